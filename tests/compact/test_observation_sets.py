"""A set of observations is a set like any other."""

import json
import re

import numpy as np
import pytest

import calib
from calib.cli.main import main


@pytest.fixture
def sets(made):
    return [calib.load(made.quality[key]["location"]) for key in ("set", "holdout")]


def test_it_is_inspected_verified_and_compared(sets, capsys):
    paths = [str(samples.path) for samples in sets]
    main(["inspect", paths[0]])
    main(["verify", paths[0]])
    printed = " ".join(capsys.readouterr().out.split())
    assert "holding observations" in printed and "uint8 [32, 32, 3]" in printed and "OK" in printed
    main(["inspect", *paths, "--json", "--html", "both.html"])
    assert [row["frames"] for row in json.loads(capsys.readouterr().out)] == [4, 4]


def test_merged_sets_keep_their_frames_and_pictures_and_calibrate(sets):
    main(["merge", *(str(samples.path) for samples in sets), "--output", "merged"])
    main(["convert", "merged", "again", "--format", "safetensors"])
    merged = calib.load("again")
    for found, expected in zip(merged, [*sets[0], *sets[1]], strict=True):
        assert found.keys() == expected.keys()
        assert all(np.array_equal(found[key], expected[key]) for key in expected)
    page = merged.place.file("_report.html").read_text()
    assert len(re.findall("data:image/jpeg", page)) == 2 * len(merged)
    assert calib.quantize_policy(set="again", method="plain").quality["set"]["frames"] == 8


@pytest.mark.parametrize("format", ["bin", "actquant"])
def test_a_format_that_cannot_hold_it_is_refused(sets, format):
    with pytest.raises(SystemExit, match="these samples are raw pictures"):
        main(["convert", str(sets[0].path), "out", "--format", format])
