import re
from html.parser import HTMLParser

import numpy as np

from calib.job.merge import merge
from tests.support import datasets

HOSTILE = '<script>alert(1)</script> "><img src=x onerror=alert(2)> [bold]'


class Page(HTMLParser):
    def __init__(self, samples):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(samples.place.file("_report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_shows_instructions_as_text(collect, tmp_path):
    path = datasets.rlds(
        tmp_path / "data", [datasets.episode(0, task=HOSTILE), datasets.episode(1)]
    )
    samples = collect(f"dataset.path={path}", "sampler.episodes=2")
    page = Page(samples)
    assert HOSTILE in page.text and "script" not in page.tags
    assert len(page.links) == 20 and all(link.startswith("data:image/jpeg") for link in page.links)
    assert samples.provenance["command"] in page.text and "No warnings" in page.text
    assert len(re.findall(r": \d+% overlap", page.text)) == 7


def test_warnings_of_cameras_clipping_and_lost_episodes(collect, tmp_path):
    steps = datasets.episode(0)
    steps["observation/wrist_image"][:] = 0
    steps["observation/image"][:] = steps["observation/image"][0]
    steps["action"][:, :6] = np.sign(steps["action"][:, :6]) * 9
    path = datasets.rlds(tmp_path / "data", [steps, datasets.episode(1, 3)])
    text = Page(collect(f"dataset.path={path}")).text
    for warning in (
        "one constant colour in 5 of 5",
        "the same picture",
        "100% of the action values",
        "too short",
    ):
        assert warning in text


def test_targets_alone_get_no_report(collect):
    assert not list(collect("targets_only=true").path.glob("*.html"))


def test_a_merged_set_has_a_report_of_its_own(collect, tmp_path):
    other = datasets.rlds(tmp_path / "data", [datasets.episode(9, task=HOSTILE)])
    parts = [collect("sampler.episodes=1"), collect(f"dataset.path={other}", "sampler.episodes=1")]
    page, pages = Page(merge(parts, tmp_path / "merged")), [Page(part) for part in parts]
    assert "10frames" in page.text and "2 of 7episodes" in page.text and "512.0 tokens" in page.text
    assert page.links == pages[0].links + pages[1].links and "script" not in page.tags
    assert page.text.count(HOSTILE) == pages[1].text.count(HOSTILE) == 7
    assert all(part.provenance["command"] in page.text for part in parts)


def test_tasks_are_counted_as_the_table_lists_them_and_coverage_has_a_yardstick(collect, tmp_path):
    steps = datasets.episode(0)
    steps["language_instruction"][2:] = ["let go"] * 10
    job = f"dataset.path={datasets.rlds(tmp_path / 'data', [steps])}", "content=observations"
    text = Page(collect(*job)).text
    assert "2 of 2tasks" in text and text.count(f"random frames: {1 - 0.95**5:.0%}") == 2
    assert "1 of 2tasks" in Page(collect(*job, "sampler.frames=1")).text
