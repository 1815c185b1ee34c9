"""The second list of conditions from the field: those of datasets, and of how they feed a model."""

import runpy

import numpy as np

import calib
from tests.conformance.reference import MODELS, REFERENCE

FIELD = REFERENCE / "field2"


def checkpoint_of(case, folder):
    return runpy.run_path(str(FIELD / "build.py"))["build"](FIELD / case, folder)


def collect(checkpoint, data, *overrides):
    few = ["sampler.episodes=3", "sampler.frames_per_episode=1", "targets_only=true"]
    where = [f"model.checkpoint={checkpoint}", f"dataset.path={FIELD / data}"]
    return calib.collect(*where, *few, *overrides)


def assert_same(found, expected, *keys):
    assert len(found) == len(expected) == 3
    for key in keys:
        assert all(np.array_equal(a[key], b[key]) for a, b in zip(found, expected, strict=True))
    assert found.provenance["warnings"] == expected.provenance["warnings"] == []


def test_stray_episode_table():
    dataset = calib.open_dataset(FIELD / "stray_episode_table")
    assert [episode.length for episode in dataset.episodes] == [12, 10, 14]
    red, green, _ = dataset.images(2, [5], "front")[0].mean(axis=(0, 1))
    assert (round((red - 10) / 6), round((green - 40) / 50)) == (5, 2)


def test_joint_order(tmp_path):
    checkpoint = checkpoint_of("joint_order", tmp_path / "checkpoint")
    sets = (collect(checkpoint, f"joint_order/{name}") for name in ("dataset", "matching"))
    assert_same(*sets, "state", "actions", "input_ids")


def test_annotated_task(tmp_path):
    checkpoint = checkpoint_of("annotated_task", tmp_path / "checkpoint")
    keys = [f"model.base={MODELS}/groot/backbone", "model.embodiment=new_embodiment"]
    sets = [collect(checkpoint, f"annotated_task/{n}", *keys) for n in ("dataset", "matching")]
    assert_same(*sets, "input_ids")
    assert sets[0][0]["task"] == "put the cube in the tray"


def test_openx_bgr():
    job = MODELS / "smolvla/checkpoint", "openx_bgr", f"model.base={MODELS}/smolvla/backbone"
    assert any("BGR" in warning for warning in collect(*job).provenance["warnings"])
    swapped = collect(*job, "dataset.bgr=true")
    assert not any("BGR" in warning for warning in swapped.provenance["warnings"])
    row = swapped.row(2)
    red, green, _ = next(iter(row["pictures"].values())).mean(axis=(0, 1))
    assert (round((red - 10) / 6), round((green - 40) / 50)) == (row["step"], row["episode"])
