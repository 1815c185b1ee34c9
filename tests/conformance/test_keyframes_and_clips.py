"""Against PerAct's keyframes and replay buffer, and Cosmos' Dataset_3D."""

from functools import cache

import numpy as np
import pytest

import calib
from calib.contracts.episodes import Signals
from calib.plugins.models.bc_lang import next_pose
from calib.plugins.models.video_clip import VideoClip, VideoClipOptions, motions
from calib.plugins.samplers import keyframe as discovery
from calib.plugins.samplers.window import Window
from calib.processing.rotations import to_angles, to_matrix
from tests.conformance.reference import DATASETS, assert_close, assert_picture, read
from tests.conformance.test_datasets import SAMPLES

BRIDGE = DATASETS / "bridge/irasim_bridge"
SCALE = [20] * 6 + [1]


def assert_angles(found, expected, scale=1):
    turn = 2 * np.pi * scale
    assert_close(
        (np.array(found) - expected + turn / 2) % turn - turn / 2,
        np.zeros_like(expected),
        1e-9 * scale,
    )


def test_keyframe_goldens():
    cases = read(DATASETS / "goldens/rlbench_keypoints.json")["cases"]
    assert len(cases) == 54
    for case in cases:
        arms = [case["right"], case["left"]] if "right" in case else [case]
        speed, gripper = (np.array([arm[key] for arm in arms]).T for key in ("speed", "open"))
        signals = Signals(np.arange(len(speed)), [], gripper=gripper, joint_velocities=speed)
        assert discovery.heuristic(signals, 0.1) == case["heuristic"], case["name"]
        for key, find in (
            ("fixed_interval", discovery.fixed_interval),
            ("random", lambda n: discovery.at_random(n, 0)),
        ):
            if isinstance(case.get(key), str):
                with pytest.raises(ValueError):
                    find(len(speed))
            elif key in case:
                assert find(len(speed)) == case[key]


@pytest.mark.parametrize("name", SAMPLES["rlbench"])
def test_keyframes_of_recordings(name):
    dataset = calib.open_dataset(DATASETS / "rlbench" / name)
    for episode, listed in enumerate(
        read(DATASETS / "rlbench" / name / "expected.json")["episodes"]
    ):
        expected = listed["keypoints"]
        for delta, keyframes in {
            0.1: expected["heuristic"],
            **expected["heuristic_by_stopping_delta"],
        }.items():
            assert discovery.heuristic(dataset.signals(episode), float(delta)) == keyframes


@pytest.mark.parametrize(
    "name",
    [
        "bridge/irasim_bridge",
        "bridge/ctrlworld_droid",
        "hdf5/robomimic_lift_low_dim",
        *(f"lerobot/{n}" for n in SAMPLES["lerobot"]),
    ],
)
def test_derived_keyframes_are_a_handful(name):
    dataset = calib.open_dataset(DATASETS / name)
    counts = [
        len(discovery.heuristic(dataset.signals(e), 0.1)) for e in range(len(dataset.episodes))
    ]
    assert max(counts) <= 12 and np.mean(counts) >= 2


def test_quaternion_goldens():
    for case in read(DATASETS / "goldens/rlbench_keypoints.json")["actions"]:
        pose, gripper = np.array([[case["gripper_pose"]]]), np.array([[case["gripper_open"]]])
        assert_close(
            next_pose(Signals(np.arange(1), [], pose=pose, gripper=gripper), 0),
            case["action"],
            1e-6,
        )


def test_rotation_and_resize_goldens():
    golden = read(DATASETS / "goldens/bridge_geometry.json")
    for case in golden["euler"]:
        assert_close(to_matrix(case["euler"], "euler"), case["rotm"], 1e-9)
        assert_angles(to_angles(to_matrix(case["euler"], "euler")), case["euler_back"])
    for case in golden["actions"]:
        for accumulate, key in enumerate(("relative_scaled", "accumulated_scaled")):
            found = motions(np.array(case["states"]), case["gripper"], "euler", accumulate) * SCALE
            assert_angles(found, case[key], 20)
    for case in golden["resize"]:
        frame = np.array(case["input_chw"], np.uint8).transpose(1, 2, 0)
        assert (
            VideoClip(VideoClipOptions(size=case["size"])).video([frame])[:, 0].tolist()
            == case["uint8"]
        )


def clips(case, *overrides):
    stride = 1 if case["mode"] == "train" else case["val_start_frame_interval"]
    window = {"length": case["num_frames"], "interval": case["sequence_interval"], "stride": stride}
    sampler = [f"sampler.{key}={value}" for key, value in window.items()]
    return calib.collect(
        "model=video_clip", "dataset=irasim", f"dataset.path={BRIDGE}", *sampler, *overrides
    )


def test_windows():
    for case in read(BRIDGE / "expected_windows.json")["windows"]:
        if case["n_windows"] == 0:
            with pytest.raises(calib.CalibError, match="spans 100 steps"):
                clips(case)
            continue
        samples = clips(case, "targets_only=true")
        episodes = samples.provenance["datasets"][0]["episodes"]
        found = [
            (episodes[str(r["episode"])]["origin"].split("/")[-1], r["step"])
            for r in samples.frames.to_pylist()
        ]
        assert found == [
            (e["file"], start) for e in case["starts_in_order"] for start in e["starts"]
        ]


@pytest.mark.parametrize("number", range(8))
def test_clips(number, monkeypatch):
    case = read(BRIDGE / "expected_windows.json")["items"][number]
    options = [f"model.size={case['video_size']}", f"model.accumulate={case['accumulate_action']}"]
    plan = Window.plan  # Of all the windows, only upstream's is decoded.
    monkeypatch.setattr(Window, "plan", lambda *given: [[plan(*given)[0][case["index"]]]])
    (sample,) = samples = clips(case, *options)
    assert samples.frames["steps"].to_pylist() == [case["frame_ids"]]
    assert list(sample["video"].shape) == case["video_shape"]
    assert_close(sample["actions"], case["action_scaled"], 1e-6)
    for frame, key in ((0, "first_frame"), (-1, "last_frame")):
        assert_picture(sample["video"][:, frame].transpose(1, 2, 0), case[key])
    if number == 3:
        video = clips(case, *options, "model.normalize=true")[0]["video"]
        assert_close(
            video[:, 0].mean(axis=(1, 2), dtype=float), case["normalized_first_frame_mean"], 1e-4
        )


@cache
def replay_buffer(name, *overrides):
    dataset = ["dataset=rlbench", f"dataset.path={DATASETS}/rlbench/{name}"]
    return calib.collect("model=bc_lang", "model.text_encoder=null", *dataset, *overrides)


def transitions(name, episode, *overrides):
    samples = replay_buffer(name, *overrides)
    rows = enumerate(samples.frames.to_pylist())
    return [(row, samples[index]) for index, row in rows if row["episode"] == episode]


@pytest.mark.parametrize("episode", range(3))
def test_replay_buffer(episode):
    episodes = read(DATASETS / "rlbench/peract_open_drawer/expected_replay.json")["episodes"]
    for case in episodes[episode]["runs"]:
        every = case["every_n"] if case["demo_augmentation"] else "null"
        options = [
            f"sampler.augment_every={every}",
            f"model.episode_length={case['episode_length']}",
        ]
        found = transitions("peract_open_drawer", episode, *options)
        for (row, sample), expected in zip(found, case["transitions"], strict=True):
            assert (row["step"], row["target_step"]) == (expected["obs_step"], expected["keypoint"])
            assert (sample["reward"], sample["terminal"]) == (
                expected["reward"],
                expected["terminal"],
            )
            assert_close(sample["actions"], expected["action"], 1e-6)
            assert ("final_front_rgb" in sample) == expected["terminal"]
            for key in expected.keys() & {"low_dim_state", "final_low_dim_state"}:
                assert_close(sample[key], expected[key], 1e-6)
            shapes = {
                key: [list(sample[key].shape), str(sample[key].dtype)]
                for key in case["observation_arrays"]
            }
            assert shapes == case["observation_arrays"]


def test_two_arms_give_both_arms_values():
    listed = read(DATASETS / "rlbench/bimanual_written/expected.json")["episodes"][0]
    for (_, sample), expected in zip(
        transitions("bimanual_written", 0), listed["transitions_from_step_0"], strict=True
    ):
        assert_close(sample["actions"], expected["right_action"] + expected["left_action"], 1e-6)
        assert_close(
            sample["low_dim_state"],
            expected["right_low_dim_state"] + expected["left_low_dim_state"],
            1e-6,
        )
