"""Sets side by side: at the end of a sweep, and by `calib inspect`."""

import json
import re
import shutil
from pathlib import Path
from urllib.parse import unquote

import pytest

from calib.cli.main import main
from tests.support.running import ROOT


@pytest.fixture
def inspect(capsys):
    def inspect(*arguments):
        capsys.readouterr()
        main(["inspect", *map(str, arguments)])
        printed = capsys.readouterr().out
        return json.loads(printed) if "--json" in arguments else printed

    return inspect


def test_a_sweeps_table_is_given_again_from_its_folder(openvla_job, inspect, capsys):
    sweep = ["sampler=stratified,uniform", "sampler.frames=4,30", "name=<i>", "output_dir=sets"]
    main(["-m", *openvla_job, "content=observations", "hydra.sweep.dir=sweep", *sweep])
    table = capsys.readouterr().out.splitlines()[-5:]
    assert inspect("sweep").splitlines()[:5] == table and "states" in table[0]
    rows, by_folder = inspect("sweep", "--json"), inspect("sets", "--json")
    assert rows[2]["overrides"] == "sampler=uniform sampler.frames=4"
    assert rows[0]["state_coverage"] < rows[1]["state_coverage"] and rows[0]["advice"]
    assert {(r["differs"], r["state_coverage"], r["seq_len_max"]) for r in by_folder} == {
        (r["overrides"], r["state_coverage"], r["seq_len_max"]) for r in rows
    }
    assert rows[2]["overrides"] in Path("sweep/comparison.html").read_text()


def test_a_set_that_records_no_coverage_is_measured(collect, inspect):
    keys = ("sampler.frames=6", "sampler.exclude_tasks=*bowl")
    sets = [collect(*keys, how).path for how in ("content=observations", "targets_only=true")]
    recorded, measured = inspect(*sets, "--json")
    for figure in ("tasks", "possible_tasks", "state_coverage", "action_coverage", "duplicates"):
        assert recorded[figure] == measured[figure] is not None


def test_what_differs_is_named_and_stays_text(collect, inspect):
    sets = [collect("targets_only=true", *keys).path for keys in ([], ["dataset.instruction=<b>x"])]
    rows = inspect(*sets, "--json", "--html", "page.html")
    assert [row["differs"] for row in rows] == [
        f"dataset.instruction={v}" for v in ("null", "<b>x")
    ]
    assert "&lt;b&gt;x" in (page := Path("page.html").read_text()) and "<b>x" not in page


def test_released_sets_are_compared_without_their_dataset(inspect):
    shutil.copytree(ROOT / "tests/released/1.0.0", "old")
    rows = inspect("old/bin", "old/safetensors", "--json")
    assert [row["differs"] for row in rows] == ["format=bin", "format=safetensors"]
    assert [(row["frames"], row["state_coverage"]) for row in rows] == [(2, None)] * 2
    assert inspect("old").count("format=") == 3


def test_a_narrow_terminal_gets_whole_columns(inspect, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    printed = inspect(*(ROOT / "tests/released/1.0.0" / name for name in ("bin", "safetensors")))
    blocks = printed.split("\n\n")
    assert len(blocks) == 3 and "format=safetensors" in blocks[0] and "result" in blocks[2]


def test_what_is_no_set_is_named(inspect, libero):
    with pytest.raises(SystemExit, match="is not a set"):
        inspect(ROOT / "tests/released/1.0.0/bin", libero)


def test_a_dataset_that_holds_a_set_is_still_a_dataset(libero, inspect):
    shutil.copytree(libero, "data")
    shutil.copytree(ROOT / "tests/released/1.0.0/bin", "data/set")
    assert inspect("data", "--json")["format"] == "rlds"


def test_the_page_links_to_each_report_and_replaces_no_other_file(collect, inspect):
    keys = ("content=observations", "name='a #1'")
    sets = [collect(*keys, f"sampler.frames={frames}") for frames in (4, 8)]
    for _ in range(2):
        inspect(*(samples.path for samples in sets), "--html", "pages/page.html")
    links = set(re.findall(r'href="([^"#]+)"', Path("pages/page.html").read_text()))
    reports = {samples.place.file("_report.html").resolve() for samples in sets}
    assert {Path("pages", unquote(link)).resolve() for link in links} == reports
    Path("notes.html").write_text("mine")
    with pytest.raises(SystemExit, match="is not a comparison"):
        inspect(*(samples.path for samples in sets), "--html", "notes.html")
    assert Path("notes.html").read_text() == "mine"
