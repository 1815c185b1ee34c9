"""What an author meets while writing: edits that must count, bugs, and first mistakes."""

import numpy as np
import pytest
from PIL import Image

import calib
from calib import CalibError
from calib.cli.main import main
from calib.policy.statistics import dataset_statistics
from tests.support.authoring import edit, frame_of, restart
from tests.support.datasets import TASKS

FLIPPED = (".read_bytes())", ".read_bytes())[::-1]")
EDITS = {
    "scan": ("dataset.py", "return index", "index.episodes.pop()\n        return index"),
    "read_images": ("dataset.py", *FLIPPED),
    "sampler": ("sampler.py", "[-1]", "[0]"),
    "feed": ("model.py", "Resampling.BOX", "Resampling.NEAREST"),
    "embedder": ("model.py", "(255)", "(127)"),
    "format": ("format.py", "save(path, **sample)", "save(path, **sample, more=np.ones(1))"),
}


def held(samples):
    return [{key: array.tolist() for key, array in sample.items()} for sample in samples]


@pytest.mark.parametrize("file, old, new", EDITS.values(), ids=EDITS)
def test_an_edit_makes_a_new_set(file, old, new, job, package, capsys):
    before = held(calib.collect(*job))
    restart()
    main(job)
    assert "up to date" in "".join(capsys.readouterr())
    edit(package / file, old, new)
    assert held(calib.collect(*job)) != before


def test_an_edit_to_a_helper_module_renews_the_index_and_the_statistics(package, recording):
    def seen():
        dataset = calib.open_dataset(recording)
        statistics = dataset_statistics(dataset, "test", lambda signals: {"state": signals.state})
        return dataset.episodes[0].task, statistics["state"]["max"]

    (package / "units.py").write_text("SCALE = 1\nPREFIX = ''\n")
    reader = package / "dataset.py"
    edit(reader, "import csv\n", "import csv\nfrom . import units\n")
    edit(reader, "state=state", "state=state * units.SCALE")
    edit(reader, "Episode(task,", "Episode(units.PREFIX + task,")
    assert seen() == (TASKS[0], [2, 0.75])
    edit(package / "units.py", "1", "2")
    assert seen() == (TASKS[0], [4, 1.5])
    edit(package / "units.py", "''", "'now '")
    assert seen() == (f"now {TASKS[0]}", [4, 1.5])


def test_an_edit_to_a_network_that_is_imported_late_counts(job, package, patchwork):
    job = [*job[1:], "model=patchwork", f"model.checkpoint={patchwork}"]
    before = held(calib.collect(*job))
    edit(package / "network.py", "/ 255", "/ 127")
    assert held(calib.collect(*job)) != before


PLACES = {
    "import": ("sampler.py", "class Last"),
    "files": ("dataset.py", "        names = self.source.walk(depth=3)"),
    "scan": ("dataset.py", "                table = self._table(name)"),
    "read_signals": ("dataset.py", "        table = self._table(episode.origin)"),
    "read_images": ("dataset.py", "        if absent :="),
    "picks": ("sampler.py", "        return [Pick("),
    "prepare": ("model.py", "        segments = runs("),
    "embed": ("model.py", "            rows = ("),
    "append": ("format.py", "        save = "),
    "read": ("format.py", "            with place.file("),
}
BUGS = {"NameError": "tabel", "KeyError": "{}['stat']", "ValueError": "a, b = 1, 2, 3"}


def plant(package, place, bug):
    file, line = PLACES[place]
    indent = line[: len(line) - len(line.lstrip())]
    edit(package / file, line, f"{indent}{BUGS[bug]}\n{line}")
    return f'calib_example/{file}", line'


def assert_shown_as_a_bug(output, frame, bug):
    assert "Traceback" in output and frame in output and f"{bug}:" in output, output
    assert "Restore the file" not in output and "damaged" not in output, output


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize("place", PLACES)
def test_a_bug_is_raised_as_it_is_and_never_skipped_as_damage(place, bug, job, package):
    plant(package, place, bug)
    with pytest.raises(Exception) as caught:
        calib.collect(*job, "dataset.on_error=skip")[0]
    assert caught.typename == bug, caught.value


@pytest.mark.parametrize("sweep", [[], ["-m", "seed=0,1"]], ids=["single", "sweep"])
@pytest.mark.parametrize("place", ["import", "read_signals", "picks", "embed", "append"])
def test_the_command_shows_a_bugs_traceback(place, sweep, job, package, capsys):
    frame = plant(package, place, "NameError")
    with pytest.raises(SystemExit) as caught:
        main([*sweep, *job])
    assert caught.value.code
    assert_shown_as_a_bug(capsys.readouterr().err, frame, "NameError")


def test_a_plain_value_error_is_never_skipped_and_says_how_to_report_damage(package, recording):
    line = "                table = self._table(name)"
    edit(package / "dataset.py", line, f"                int(name[8].replace('1', 'x'))\n{line}")
    with pytest.raises(ValueError, match=r"episode_1/steps\.csv.* raise DamagedDataError"):
        calib.open_dataset(recording, on_error="skip")


def test_a_reader_with_plain_options_is_told_of_dataset_options(job, package):
    edit(package / "dataset.py", "import csv\n", "import csv\nfrom calib.base import options\n")
    edit(package / "dataset.py", "(DatasetOptions)", "(options.Options)")
    with pytest.raises(CalibError, match=r"subclass of calib\.plugin\.DatasetOptions"):
        calib.collect(*job)


def test_a_file_without_defaults_is_told_of_them(job, package):
    edit(package / "conf/dataset/csv_png.yaml", "defaults: [auto]", "path: null")
    with pytest.raises(CalibError, match=r"defaults: \[auto\]"):
        calib.collect(*job, "dataset.cameras=[front]")


def test_a_sampler_with_plain_options_has_the_shared_keys(job, package):
    own = "from calib.base.options import Options\nclass Own(Options):\n    back: int = 1\n"
    edit(package / "sampler.py", "class Last(EpisodeSampler):", f"{own}class Last(EpisodeSampler):")
    edit(package / "sampler.py", "    def picks", "    options: Own\n    def picks")
    edit(package / "sampler.py", "[-1]", "[-self.options.back]")
    samples = calib.collect(*job, "sampler.episodes=2", "+sampler.back=2")
    assert samples.frames["step"].to_pylist() == [2, 2]


def test_rgba_frames_lose_their_alpha(job, package, recording):
    before = held(calib.collect(*job))
    Image.fromarray(frame_of(0, 3)).convert("RGBA").save(recording / "episode_0/front/3.png")
    as_stored = "from calib.plugins.datasets.images import decode_image as decode_rgb\n"
    edit(package / "dataset.py", "Table = ", f"{as_stored}Table = ")
    assert held(calib.collect(*job)) == before
    assert np.array_equal(calib.open_dataset(recording).images(0, [3], "front")[0], frame_of(0, 3))


def test_a_sampler_without_defaults_is_told_of_them(job, package):
    edit(package / "conf/sampler/last.yaml", "defaults: [stratified]", "")
    with pytest.raises(CalibError, match=r"takes sampler\.episodes.*defaults: \[stratified\]"):
        calib.collect(*job)


def test_a_damaged_file_is_not_blamed_on_the_format(job):
    samples = calib.collect(*job)
    samples.place.file("-0.npz").write_bytes(b"PK")
    with pytest.raises(CalibError, match="calib verify"):
        samples[0]
