"""Each sample dataset against the values that its own reader, or an independent one, gave."""

import numpy as np
import pytest

import calib
from tests.conformance.reference import DATASETS, assert_close, assert_picture, read

SAMPLES = {
    "rlds": ["bridge", "bridge_dataset", "encodings_zoo", "encodings_zoo_array_record"],
    "lerobot": [
        *("v2_0_gr00t", "v2_1_droid_av1", "v2_1_g1_partial", "v2_1_images_in_parquet"),
        *("v3_0_bridge_av1", "v3_0_stale_file_index"),
    ],
    "bridge": ["irasim_bridge", "ctrlworld_droid"],
    "rlbench": [
        "peract_open_drawer",
        "stepjam_written",
        "bimanual_written",
        "bimanual_fork_one_arm_written",
    ],
    "hdf5": ["libero_10_written", "robomimic_lift_image", "robomimic_lift_low_dim"],
}
EVERY = [f"{kind}/{name}" for kind, names in SAMPLES.items() for name in names]


def sample(kind, name, **options):
    return calib.open_dataset(DATASETS / kind / name, **options), read(
        DATASETS / kind / name / "expected.json"
    )


def position(dataset, *ends):
    (found,) = [
        i for i, e in enumerate(dataset.episodes) if all(end in f"{e.origin}$" for end in ends)
    ]
    return found


def assert_cameras(dataset, episode, case):
    for camera, expected in case["cameras"].items():
        assert_picture(dataset.images(episode, [case["step"]], camera)[0], expected)


def test_every_sample_is_listed():
    assert sorted(EVERY) == sorted(
        f"{p.parts[-3]}/{p.parts[-2]}" for p in DATASETS.glob("*/*/expected.json")
    )
    assert len(EVERY) == 19


@pytest.mark.parametrize("name", SAMPLES["rlds"])
def test_rlds(name):
    whole = read(DATASETS / "rlds" / name / "expected.json")
    for split, expected in whole["splits"].items():
        dataset, _ = sample("rlds", name, split=split)
        assert sorted(dataset.cameras) == sorted(whole["cameras"])
        listed = [(episode["length"], episode["task"]) for episode in expected["episodes"]]
        assert [(episode.length, episode.task) for episode in dataset.episodes] == listed
        for case in expected["samples"]:
            assert_cameras(dataset, case["episode"], case)
            for key, value in case["values"].items():
                found = dataset.values(case["episode"], key)[case["step"]]
                if isinstance(value, dict):
                    assert list(found.shape) == value["shape"]
                    assert_close(found.ravel()[:4], value["first4"], 1e-6)
                elif np.asarray(value).dtype.kind in "bf" and np.size(value):
                    assert_close(
                        np.asarray(found, float),
                        np.array(value, float),
                        1e-9 if "bytes" in key else 1e-6,
                    )
                else:
                    assert np.asarray(found).tolist() == value


@pytest.mark.parametrize("name", SAMPLES["lerobot"])
def test_lerobot(name):
    dataset, expected = sample("lerobot", name)
    assert (dataset.cameras, dataset.fps) == (expected["cameras"], expected["fps"])
    assert [e.length for e in dataset.episodes] == [e["length"] for e in expected["episodes"]]
    for case in expected["samples"]:
        episode, step = position(dataset, f"episode {case['episode']}$"), case["step"]
        signals = dataset.signals(episode)
        assert signals.task[step] == case["task"]
        for found, key in (
            (signals.state, "state"),
            (signals.action, "action"),
            (signals.time, "timestamp"),
        ):
            assert_close(found[step], case[key], 1e-6)
        assert_cameras(dataset, episode, case)


@pytest.mark.parametrize("name", SAMPLES["bridge"])
def test_irasim(name):
    expected = read(DATASETS / "bridge" / name / "expected.json")
    for listed in expected["episodes"]:
        dataset, _ = sample("bridge", name, split=listed["split"])
        episode = position(dataset, listed["annotation"])
        found, signals = dataset.episodes[episode], dataset.signals(episode)
        assert (found.length, found.task, dataset.fps) == (
            listed["length"],
            listed["task"],
            listed["container_fps"],
        )
        for case in (c for c in expected["samples"] if c["annotation"] == listed["annotation"]):
            assert_close(signals.state[case["step"]], case["state"], 1e-9)
            if case["stored_action"] is not None:
                assert_close(signals.action[case["step"]], case["stored_action"], 1e-9)
                assert_close(
                    signals.gripper_travel[case["step"], 0], case["continuous_gripper_state"], 1e-9
                )
            assert_cameras(dataset, episode, case)


@pytest.mark.parametrize("name", SAMPLES["rlbench"])
def test_rlbench(name):
    from calib.plugins.models.bc_lang import point_cloud

    dataset, expected = sample("rlbench", name)
    assert sorted(dataset.cameras) == sorted(expected["cameras"])
    listed = [(episode["length"], episode["descriptions"][0]) for episode in expected["episodes"]]
    assert [(episode.length, episode.task) for episode in dataset.episodes] == listed
    for case in expected["samples"]:
        variation = [f"variation{case['variation']}/"] if "variation" in case else []
        episode, step = position(dataset, f"episode{case['episode']}$", *variation), case["step"]
        signals, state = dataset.signals(episode), case["state"]
        arms = [state["right"], state["left"]] if "right" in state else [state]
        for found, key in (
            (signals.pose, "gripper_pose"),
            (signals.gripper, "gripper_open"),
            (signals.fingers, "gripper_joint_positions"),
        ):
            assert_close(found[step], [arm[key] for arm in arms], 1e-9)
        assert_close(
            signals.joint_velocities[step],
            np.ravel([arm["joint_velocities"] for arm in arms]),
            1e-9,
        )
        assert_cameras(dataset, episode, case)
        for camera, golden in case["depth"].items():
            depth, matrices = (
                dataset.depth(episode, step, camera),
                dataset.camera_matrices(episode, step, camera),
            )
            assert_close(matrices[0], golden["intrinsics"], 1e-9)
            cloud = point_cloud(depth, *matrices)
            for pixel in golden["pixels"]:
                assert_close(depth[pixel["row"], pixel["col"]], pixel["metres"], 1e-6)
                assert_close(cloud[:, pixel["row"], pixel["col"]], pixel["xyz"], 1e-6)


@pytest.mark.parametrize("name", SAMPLES["hdf5"])
def test_hdf5(name):
    dataset, expected = sample("hdf5", name, drop_idle=True)
    assert dataset.cameras == expected["cameras"]
    for episode, listed in zip(dataset.episodes, expected["episodes"], strict=True):
        assert (episode.length, episode.task) == (listed["length"], listed["task"] or "")
        assert list(episode.idle) == (listed["noop_steps"] if "libero" in name else [])
    for case in expected["samples"]:
        episode, step = position(dataset, case["file"], f"{case['demo']}$"), case["step"]
        parts = [
            case["obs"].get(f"robot0_{key}", []) for key in ("eef_pos", "eef_quat", "gripper_qpos")
        ]
        assert_close(
            dataset.signals(episode).state[step], case.get("state8") or np.concatenate(parts), 1e-9
        )
        assert_close(dataset.signals(episode).action[step], case["action"], 1e-9)
        assert_cameras(dataset, episode, case)
        for camera, upright in case.get("cameras_rotated_180", case["cameras"]).items():
            assert_picture(dataset.upright_images(episode, [step], camera)[0], upright)


def test_robomimic_masks_are_splits():
    dataset, expected = sample("hdf5", "robomimic_lift_low_dim", split="valid")
    valid = [episode["demo"] for episode in expected["episodes"] if "valid" in episode["masks"]]
    assert [episode.address[1] for episode in dataset.episodes] == valid


@pytest.mark.parametrize("name", [name for name in EVERY if "low_dim" not in name])
def test_every_sample_with_cameras_yields_a_set(name, collect_smolvlm):
    samples = collect_smolvlm(
        DATASETS / name, "dataset.instruction=do it", "sampler.frames_per_episode=2"
    )
    assert len(samples) >= 2 and np.isfinite(samples[-1]["inputs_embeds"]).all()


def test_bridge_defaults_to_its_first_camera_and_warns_of_a_black_one(collect_smolvlm):
    path, quick = DATASETS / "rlds/bridge_dataset", "sampler.frames_per_episode=1"
    assert list(collect_smolvlm(path, quick).provenance["datasets"][0]["cameras"]) == [
        "observation/image_0"
    ]
    warnings = collect_smolvlm(path, quick, "dataset.cameras=[image_3]").provenance["warnings"]
    assert any("image_3" in warning and "constant" in warning for warning in warnings)


def test_a_partial_download_is_recorded(collect_smolvlm):
    samples = collect_smolvlm(DATASETS / "lerobot/v2_1_g1_partial", "sampler.frames_per_episode=1")
    assert len(samples.provenance["datasets"][0]["left_out"]["missing"]) == 98


def test_bridges_val_split_is_recognised_as_its_train_split(collect_smolvlm):
    from calib.sets.compare import shared_episodes

    every = ["sampler.episodes=-1", "sampler.frames_per_episode=1", "targets_only=true"]
    sets = [
        collect_smolvlm(DATASETS / "rlds/bridge_dataset", *every, f"dataset.split={s}")
        for s in ("train", "val")
    ]
    assert len(shared_episodes(*sets)) == 25
