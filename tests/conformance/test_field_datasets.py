"""Datasets with faults from the field. A frame's red tells its number, green its episode."""

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.base.notices import recording
from tests.conformance.reference import MODELS, REFERENCE, writable_copy

FIELD = REFERENCE / "field"
TASKS = ("put the cube in the tray", "push the cup to the left")


def assert_frames(dataset, numbers, first=0):
    assert len(dataset.episodes) == len(numbers)
    for position, number in enumerate(numbers):
        length = dataset.episodes[position].length
        for camera in dataset.cameras:
            red, green, _ = dataset.images(position, range(length), camera).mean(axis=(1, 2)).T
            assert np.round((red - 10) / 6).tolist() == list(range(first, first + length))
            assert set(np.round((green - 40) / 50)) == {number}


def smolvla(case, tmp_path, *overrides):
    checkpoint = writable_copy(MODELS / "smolvla/checkpoint", tmp_path / "checkpoint")
    for path in (FIELD / case).glob("checkpoint/*"):
        (checkpoint / path.name).write_bytes(path.read_bytes())
    path = next((FIELD / case).glob("dataset"), FIELD / case)
    model = [f"model.checkpoint={checkpoint}", f"model.base={MODELS}/smolvla/backbone"]
    job = ["dataset=auto", f"dataset.path={path}", "sampler.frames_per_episode=1", *overrides]
    return calib.collect("model=smolvla", *model, *job, "targets_only=true")


@pytest.mark.parametrize(
    "case", ["trimmed_start", "uneven_video", "end_on_last_frame", "no_task_column"]
)
def test_sound_data_is_read_without_a_warning(case):
    with recording() as warnings:
        dataset = calib.open_dataset(FIELD / case)
        assert_frames(dataset, [0, 1, 2], first=6 * (case == "trimmed_start"))
    assert warnings == [] and dataset.episodes[1].task == dataset.signals(1).task[0] == TASKS[1]


def test_short_video(tmp_path):
    dataset = calib.open_dataset(FIELD / "short_video")
    for camera in dataset.cameras:
        with pytest.raises(CalibError, match="30 frames for its 32 steps"):
            dataset.images(1, [10], camera)
    samples = smolvla("short_video", tmp_path, "dataset.on_error=skip", "sampler.episodes=3")
    assert samples.frames["episode"].to_pylist() == [0, 2]


@pytest.mark.parametrize(
    ("case", "message", "sound"),
    [
        ("overlapping_clips", "episodes 1 and 2 both claim", [0]),
        ("interrupted", "no footer", [0, 1]),
    ],
)
def test_damage_that_can_be_skipped(case, message, sound):
    with pytest.raises(CalibError, match=message):
        calib.open_dataset(FIELD / case)
    dataset = calib.open_dataset(FIELD / case, on_error="skip")
    assert_frames(dataset, sound)
    assert message in dataset.index.damaged[0]


def test_fewer_than_counted():
    dataset = calib.open_dataset(FIELD / "fewer_than_counted")
    assert_frames(dataset, [0, 1, 3])
    assert dataset.index.missing == ["episode 2 (not in the list of episodes)"]


@pytest.mark.parametrize(
    ("case", "cameras"),
    [
        ("depth_in_name", ["depth_camera_rgb", "wrist"]),
        ("unmapped_camera", ["front", "side"]),
        ("image_and_top_image", ["image", "wrist45_image"]),
    ],
)
def test_cameras(case, cameras, tmp_path):
    given = smolvla(case, tmp_path, "sampler.episodes=1").provenance["datasets"][0]["cameras"]
    assert [camera.split(".")[-1] for camera in given.values()] == cameras


def test_hdf5():
    assert calib.open_dataset(FIELD / "two_arms").signals(0).state.shape == (12, 18)
    with pytest.raises(CalibError, match="ALOHA's layout"):
        calib.open_dataset(FIELD / "aloha_hdf5")
