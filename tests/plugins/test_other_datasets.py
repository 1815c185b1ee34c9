"""HDF5, RLBench and IRASim, and how cameras are assigned."""

import os
import pickle

import h5py
import numpy as np
import pytest

import calib
from calib import CalibError
from calib.contracts.cameras import CameraRig
from tests.support import datasets
from tests.support.running import edit_json


def test_raw_libero_gives_openvla_what_its_rlds_copy_does(collect, tmp_path):
    data = datasets.episodes(1, side=64)
    job = ["format=actquant", "model.statistics=dataset"]
    copy = collect(f"dataset.path={datasets.rlds(tmp_path / 'rlds', data)}", *job)
    raw = collect(
        "dataset=hdf5", f"dataset.path={datasets.raw_libero(tmp_path / 'raw', data)}", *job
    )
    for a, b in zip(copy, raw, strict=True):
        assert all(np.array_equal(a[key], b[key]) for key in ("input_ids", "actions", "proprio"))
        assert np.abs(a["pixel_values"] - b["pixel_values"]).mean() < 0.1
    recorded = raw.provenance["datasets"][0]
    assert recorded["orientation"] == "rotate_180" and "dataset.pairing" in recorded["notes"][0]


def test_idle_steps_and_pairing_keep_stored_step_numbers(collect, tmp_path):
    steps = datasets.episode(0, 20)
    steps["action"][[0, 1, 4, 10], :6] = 0  # Step 10 closes the gripper, so it is not idle.
    job = ["dataset=hdf5", f"dataset.path={datasets.raw_libero(tmp_path / 'raw', [steps])}"]
    job += [
        "targets_only=true",
        "model.chunk=1",
        "dataset.name=libero_spatial",
        "sampler.frames_per_episode=-1",
    ]
    every, busy, paired = (
        collect(*job, *more) for more in ([], ["dataset.drop_idle=true"], ["dataset.pairing=next"])
    )
    assert busy.frames["step"].to_pylist() == [2, 3, *range(5, 20)]
    assert busy.provenance["datasets"][0]["episodes"]["0"]["idle_steps"] == [0, 1, 4]
    assert np.array_equal(busy[2]["actions"], every[5]["actions"])
    assert len(paired) == 19 and np.array_equal(paired[4]["actions"], every[5]["actions"])


def test_hdf5_demos_are_in_number_order_and_a_cut_off_file_is_named(tmp_path):
    root = datasets.raw_libero(
        tmp_path / "raw",
        [datasets.episode(n, 2, "a") for n in range(11)] + [datasets.episode(0, 2, "b")],
    )
    assert [e.address[1] for e in calib.open_dataset(root).episodes] == [
        f"demo_{n}" for n in range(12)
    ]
    path = root / "KITCHEN_SCENE1_b_demo.hdf5"
    path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(CalibError, match=path.name):
        calib.open_dataset(root)
    assert len(calib.open_dataset(root, on_error="skip").episodes) == 11


def test_hdf5_links_are_not_followed(tmp_path):
    (path,) = datasets.raw_libero(tmp_path / "raw", datasets.episodes(1)).iterdir()
    with h5py.File(path, "a") as file:
        file["data/demo_0/obs/secret"] = h5py.ExternalLink("../other.h5", "/")
    with pytest.raises(CalibError, match="outside the dataset's folder"):
        calib.open_dataset(path)


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


@pytest.mark.parametrize("name", ["low_dim_obs.pkl", "variation_descriptions.pkl"])
def test_a_pickle_that_names_anything_else_is_refused_unrun(name, tmp_path):
    root = datasets.rlbench(tmp_path / "demos", datasets.episodes(1))
    next(root.rglob(name)).write_bytes(pickle.dumps([Trap()]))
    with pytest.raises(CalibError, match=rf"{name} is refused: it names \w+\.mkdir"):
        calib.open_dataset(root)
    assert not (tmp_path / "sprung").exists()


def test_rlbench_needs_only_the_sampled_images_and_notices_when_they_change(
    collect_smolvlm, tmp_path
):
    root = datasets.rlbench(tmp_path / "demos", datasets.episodes(3))
    folder = root / "task/all_variations/episodes/episode2/front_rgb"
    (folder / "5.png").unlink()
    first = collect_smolvlm(root, "sampler.frames_per_episode=2")
    with pytest.raises(CalibError, match=r"episode2/front_rgb/5\.png"):
        collect_smolvlm(root)
    (folder / "11.png").write_bytes((folder / "3.png").read_bytes())
    assert collect_smolvlm(root, "sampler.frames_per_episode=2").path != first.path


def test_irasim_videos_as_a_dict_and_outside_the_folder(tmp_path):
    root = datasets.irasim(tmp_path / "bridge", datasets.episodes(1), "val")
    edit_json(
        root / "annotation/val/0.json",
        videos={"0": {"video_path": "videos/val/0/rgb.mp4"}},
        texts=[],
    )
    dataset = calib.open_dataset(root)
    assert (
        datasets.step_shown(dataset.images(0, [9], "0")[0]) == 9 and dataset.episodes[0].task == ""
    )
    for path in ("../secret.mp4", "/etc/passwd", "videos\\..\\..\\x.mp4"):
        edit_json(root / "annotation/val/0.json", videos=[{"video_path": path}])
        with pytest.raises(CalibError, match="outside its folder"):
            calib.open_dataset(root)


def test_a_folder_of_nothing_known(tmp_path):
    with pytest.raises(CalibError, match="not a dataset in a known format"):
        calib.open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("available", "chosen", "keys", "expected"),
    [
        (["o.wrist", "o.side", "o.front"], None, ["image", "wrist_image"], ["o.front", "o.wrist"]),
        (["hand", "top"], None, ["camera1", "camera2", "camera3"], ["top", "hand"]),
        (["image", "wrist_image"], None, ["wrist", "head"], ["wrist_image", "image"]),
        (
            ["cam_right_wrist", "cam_high"],
            None,
            ["base", "left_wrist", "right_wrist"],
            {"base": "cam_high", "right_wrist": "cam_right_wrist"},
        ),
        (
            ["observation/b", "observation/a"],
            None,
            ["observation.images.a", "observation.images.b"],
            ["observation/a", "observation/b"],
        ),
        (["wrist"], None, ["front", "hand"], {"hand": "wrist"}),
        (["image", "wrist_image"], None, ["top", "side"], ["image"]),
        (["image"], None, ["wrist"], {}),
        (["wrist_image"], None, ["top"], {}),
        (["image", "left_wrist"], None, ["image", "right_wrist"], ["image"]),
        (["image", "wrist"], None, ["exterior_1", "exterior_2"], ["image"]),
        (["left_wrist"], None, ["observation.images.camera1"], ["left_wrist"]),
        (["left_wrist"], None, ["wrist"], ["left_wrist"]),
        (["a", "b", "c"], ["c", "a"], ["image", "wrist_image"], ["c", "a"]),
        (["a", "b"], {"camera2": "a"}, ["camera1", "camera2"], {"camera2": "a"}),
    ],
)
def test_cameras_go_by_name_else_by_role(available, chosen, keys, expected):
    expected = expected if isinstance(expected, dict) else dict(zip(keys, expected, strict=False))
    assert CameraRig(available, chosen).assign(keys, {}) == expected


def test_a_renaming_that_applies_is_the_whole_answer():
    keys, renames = ["camera1", "camera2", "camera3"], {"front": "camera1", "side": "camera2"}
    assert CameraRig(["wrist", "side", "front"]).assign(keys, renames) == {
        "camera1": "front",
        "camera2": "side",
    }
    assert list(CameraRig(["wrist", "top"]).assign(keys, renames).values()) == ["top", "wrist"]


@pytest.mark.parametrize(
    ("available", "expected"),
    [
        (["top_image", "wrist45_image", "image"], ["image", "wrist45_image"]),
        (["side_image", "front"], ["front"]),
        (["front_depth", "side", "wrist_depth", "wrist"], ["side", "wrist"]),
    ],
)
def test_an_exact_name_outranks_a_partial_one(available, expected):
    assert CameraRig(available).in_order() == expected


def hdf5(path, **arrays):
    with h5py.File(path, "a") as file:
        for key, values in arrays.items():
            file.pop(key, None)
            file[key] = values
    return path


@pytest.mark.parametrize("arms", [("robot0", "robot1"), ("robot0_right", "robot0_left")])
def test_robomimic_gives_every_arm(arms, tmp_path):
    state, arrays = np.arange(54.0).reshape(3, 18), {"data/demo_0/actions": np.ones((3, 14))}
    keys = [f"{arm}_{part}" for arm in arms for part in ("eef_pos", "eef_quat", "gripper_qpos")]
    for key, values in zip(keys, np.split(state, [3, 7, 9, 12, 16], axis=1), strict=True):
        arrays[f"data/demo_0/obs/{key}"] = values
    dataset = calib.open_dataset(hdf5(tmp_path / "two.hdf5", **arrays))
    assert np.array_equal(dataset.signals(0).state, state)
    assert dataset.names("state")[9] == f"{arms[1]}_eef_pos 0"


def test_hdf5_cameras_that_are_short_unreadable_or_named_after_a_depth_camera(tmp_path):
    (path,) = datasets.raw_libero(tmp_path / "raw", datasets.episodes(1)).iterdir()
    frames = np.zeros((12, 8, 8, 3), np.uint8)
    added = {"agentview_rgb": frames[2:], "depth_cam_rgb": frames, "top_depth": frames[..., :1]}
    added["side_rgb"] = frames / 255
    dataset = calib.open_dataset(
        hdf5(path, **{f"data/demo_0/obs/{k}": v for k, v in added.items()})
    )
    assert dataset.cameras == ["agentview_rgb", "depth_cam_rgb", "eye_in_hand_rgb"]
    assert "side_rgb" in dataset.index.warnings[0]
    with pytest.raises(CalibError, match="10 frames for 12 steps"):
        dataset.images(0, [0], "agentview_rgb")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"action": [0], "observations/qpos": [0]}, "is in ALOHA's layout"),
        ({"data": [0]}, "is in another layout"),
        ({"data/layer/weights": [0]}, "is in another layout"),
    ],
)
def test_sound_hdf5_of_another_layout_is_not_called_damaged(arrays, message, tmp_path):
    path = hdf5(tmp_path / "episode_0.hdf5", **arrays)
    with pytest.raises(CalibError, match=message) as caught:
        calib.open_dataset(path, plugin="hdf5")
    assert not any(word in str(caught.value) for word in ("Restore", "skip", "complete"))
    index = calib.open_dataset(datasets.raw_libero(tmp_path, datasets.episodes(1))).index
    assert len(index.episodes) == 1 and path.name in index.warnings[0]


def test_files_that_only_share_a_name_with_a_format(tmp_path):
    root = datasets.lerobot(tmp_path / "arm", datasets.episodes(1))
    hdf5(root / "weights.h5", layer=[0])
    assert len(calib.open_dataset(root).episodes) == 1
    datasets.write(tmp_path / "coco/annotation/train/0.json", {"boxes": []})
    with pytest.raises(CalibError, match="not in IRASim's layout"):
        calib.open_dataset(tmp_path / "coco")


def test_rlbench_reports_lost_steps_and_refuses_shifted_images(tmp_path):
    root = datasets.rlbench(tmp_path / "demos", datasets.episodes(2, length=3))
    episodes = root / "task/all_variations/episodes"
    (episodes / "episode1/low_dim_obs.pkl").unlink()
    (episodes / "episode0/front_rgb/0.png").rename(episodes / "episode0/front_rgb/3.png")
    dataset = calib.open_dataset(root)
    assert dataset.index.missing == ["task/all_variations/episodes/episode1/low_dim_obs.pkl"]
    assert dataset.names("state")[6:] == ["qw", "gripper"]
    with pytest.raises(CalibError, match="not numbered from 0"):
        dataset.images(0, [1], "front")


def test_a_pose_seen_from_the_base_is_no_second_arm(tmp_path):
    state, arrays = np.arange(48.0).reshape(3, 16), {"data/demo_0/actions": np.ones((3, 12))}
    keys = ("eef_pos", "eef_quat", "gripper_qpos", "base_to_eef_pos", "base_to_eef_quat")
    for key, values in zip(keys, np.split(state, [3, 7, 9, 12], axis=1), strict=True):
        arrays[f"data/demo_0/obs/robot0_{key}"] = values
    dataset = calib.open_dataset(hdf5(tmp_path / "robocasa.hdf5", **arrays))
    assert np.array_equal(dataset.signals(0).state, state[:, :9])


def test_raw_libero_is_turned_upright_whatever_its_actions_are(tmp_path):
    steps = datasets.episode(0)
    (path,) = datasets.raw_libero(tmp_path / "raw", [steps]).iterdir()
    hdf5(path, **{"data/demo_0/actions": np.ones((12, 8))})
    for action in (None, "ee_states"):
        dataset = calib.open_dataset(path, action=action)
        frame = dataset.upright_images(0, [3], "agentview_rgb")[0]
        assert np.array_equal(frame, steps["observation/image"][3])
        assert dataset.signals(0).gripper is None


def test_a_given_convention_says_what_an_hdf5_gripper_means(tmp_path):
    steps = datasets.episode(0)
    steps["action"][:, 6] = steps["action"][:, 6] < 0
    dataset = calib.open_dataset(datasets.raw_libero(tmp_path, [steps]), convention="openx")
    assert dataset.signals(0).gripper[:, 0].tolist() == [1] * 6 + [0] * 6


def test_masks_and_goals_get_no_role():
    rig = CameraRig(["front_seg", "goal_image", "side", "wrist", "wrist_mask"])
    assert rig.in_order() == ["side", "wrist"]
    assert list(rig.assign(["camera1", "camera2", "camera3"], {}).values()) == ["side", "wrist"]
    assert rig.assign(["side", "goal_image"], {})["goal_image"] == "goal_image"


@pytest.mark.parametrize("kind", ["rlds", "hdf5"])
def test_a_camera_that_is_taken_for_a_goal_can_be_named(kind, tmp_path):
    steps, frames = datasets.episode(0), np.full((12, 8, 8, 3), 40, np.uint8)
    root = datasets.WRITERS[kind](tmp_path / "data", [steps | {"observation/goal_side": frames}])
    for path in root.glob("*.hdf5"):
        hdf5(path, **{"data/demo_0/obs/goal_side": frames})
    assert len(calib.open_dataset(root).cameras) == 2
    dataset = calib.open_dataset(root, cameras="goal_side")
    assert np.array_equal(dataset.images(0, [0], dataset.cameras[0]), frames[:1])


def test_rlbench_with_more_images_than_steps_is_damaged(tmp_path):
    datasets.rlbench(tmp_path / "demos", [datasets.episode(0, 4)])
    root = datasets.rlbench(tmp_path / "demos", [datasets.episode(1, 3)])
    with pytest.raises(CalibError, match=r"front_rgb/3\.png lies past its 3 steps"):
        calib.open_dataset(root).images(0, [1], "front")
