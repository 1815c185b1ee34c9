"""What a dataset's files say of its cameras, instructions and gripper decides what is fed."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

import calib
from calib import CalibError
from calib.contracts.model import Moment
from calib.contracts.sampler import Pick
from calib.policy.feed import PolicyFeed
from calib.policy.recognition import open_model
from tests.support import datasets, groot, policies
from tests.support.datasets import TASKS, change_table

ANNOTATION = "annotation.human.task_description"


def collect(checkpoint, data, *overrides):
    job = [f"model.checkpoint={checkpoint}", f"dataset.path={data}", "content=observations"]
    return calib.collect(*job, "sampler.episodes=-1", "sampler.frames_per_episode=1", *overrides)


def cameras_of(samples):
    return [c.rpartition("/")[2] for c in samples.provenance["datasets"][0]["cameras"].values()]


@pytest.fixture
def one_camera(tmp_path):
    steps = datasets.episode(0)
    del steps["observation/wrist_image"]
    return datasets.rlds(tmp_path / "data", [steps])


def test_observations_need_every_camera_that_is_not_named_as_absent(tiny, one_camera, libero):
    with pytest.raises(CalibError, match=r"model\.absent_cameras=\[wrist_image\]"):
        collect(tiny("smolvla"), one_camera)
    for data in (one_camera, libero):
        samples = collect(tiny("smolvla"), data, "model.absent_cameras=[wrist_image]")
        assert cameras_of(samples) == ["image"] and len(samples.observation(0).images) == 1


def test_embeddings_need_the_cameras_that_are_shown_to_be_trained(copy, one_camera):
    path, embedded = copy("smolvla"), ("content=embeddings", "targets_only=true")
    policies.set_cameras(path, "camera1", "camera2", "camera3")
    assert cameras_of(collect(path, one_camera, *embedded)) == ["image"]
    policies.rename_cameras(path, image="camera1", wrist_image="camera2")
    with pytest.raises(CalibError, match=r"needs the camera observation\.images\.wrist_image, and"):
        collect(path, one_camera, *embedded)


@pytest.fixture
def annotated(tmp_path):
    """Its task_index gives a label, and another column gives the sentence."""
    root = datasets.lerobot(tmp_path / "arm", datasets.episodes(2, task="Label"), image_mode="RGB")
    tasks = [{"task_index": n, "task": text} for n, text in enumerate(["Label", *TASKS])]
    datasets.write(root / "meta/tasks.jsonl", tasks)
    for number, table in enumerate(sorted(root.glob("data/*/*"))):
        columns = {ANNOTATION: [1 + number] * 12, "other": [3] * 12, "words": pa.array(["hi"] * 12)}
        change_table(table, **columns)
    return root


@pytest.fixture
def annotating(copy):
    modalities, statistics = groot.robot()
    modalities["language"] = {"modality_keys": [ANNOTATION]}
    return groot.describe(copy("groot"), {"libero_sim": (modalities, statistics)})


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ({"human.task_description": {}, "human.name": {}}, list(TASKS[:2])),
        ({"human.task_description": {"original_key": "other"}}, [TASKS[2]] * 2),
        ({"human.task_description": {"original_key": "task_index"}}, ["Label"] * 2),
        ({"human.goal": {"original_key": "words"}, "human.validity": {}}, ["hi"] * 2),
    ],
)
def test_native_groot_reads_its_annotation(annotation, expected, annotating, annotated):
    datasets.write(annotated / "meta/modality.json", {"annotation": annotation})
    samples = collect(annotating, annotated, "content=embeddings", "targets_only=true")
    assert samples.frames["task"].to_pylist() == expected
    assert not samples.provenance["warnings"]
    assert len(samples.row(0)["pictures"]) == 2  # The dataset opens again as it was read.


def test_other_policies_and_the_user_keep_to_task_index(annotating, annotated, tiny):
    datasets.write(annotated / "meta/modality.json", {"annotation": {"a": {}, "b": {}}})
    with pytest.raises(CalibError, match=r"annotation\.a, annotation\.b\. Choose one"):
        collect(annotating, annotated)
    chosen = collect(annotating, annotated, "dataset=lerobot", "dataset.instruction_key=task_index")
    for samples in (chosen, collect(tiny("smolvla"), annotated)):
        assert samples.frames["task"].to_pylist() == ["Label"] * 2


def test_sub_tasks_are_not_replaced_by_the_whole_task(copy, annotated):
    modalities, statistics = groot.robot()
    modalities["language"] = {"modality_keys": ["sub_task"]}
    path = groot.describe(copy("groot"), {"libero_sim": (modalities, statistics)})
    with pytest.raises(CalibError, match="sub_tasks, which calib does not read"):
        collect(path, annotated)


def with_grippers(root, *grippers):
    data = datasets.episodes(len(grippers))
    for steps, gripper in zip(data, grippers, strict=True):
        steps["action"][:, 6] = gripper
    return datasets.rlds(root, data)


@pytest.mark.parametrize("convention", ["null", "libero"])
def test_groots_gripper_range_is_that_of_the_whole_dataset(convention, tmp_path):
    path = groot.for_lerobot(tmp_path / "groot", action_decode_transform="libero")
    unit = {"min": torch.tensor([-2.0] * 6 + [0]), "max": torch.tensor([2.0] * 6 + [1])}
    policies.write_statistics(path, policies.statistics(8), unit)
    for name, stored, fed in (("signed", (1, -1), [1, -1]), ("unsigned", (1, 0), [-1, 1])):
        data = with_grippers(tmp_path / name, *stored)
        samples = collect(path, data, f"dataset.convention={convention}")
        assert [sample["actions"][0, 6] for sample in samples] == fed
    closed = collect(path, with_grippers(tmp_path / "one", 1), f"dataset.convention={convention}")
    assert closed[0]["actions"][0, 6] == 1
    assert any("stays at 1" in w for w in closed.provenance["warnings"]) == (convention == "null")


def test_openvla_judges_a_convention_by_the_whole_dataset(tiny_openvla, tmp_path):
    signed = with_grippers(tmp_path / "signed", 1, -1)
    samples = collect(tiny_openvla, signed, "dataset.convention=libero")
    assert [sample["actions"][0, 6] for sample in samples] == [0, 1]
    assert not [warning for warning in samples.provenance["warnings"] if "values from" in warning]
    with pytest.raises(CalibError, match="gripper values from 0, and those of libero start at -1"):
        collect(tiny_openvla, with_grippers(tmp_path / "unit", 1, 0), "dataset.convention=libero")


@pytest.mark.parametrize(
    ("name", "cameras"),
    [
        ("utaustin_mutex", "image,wrist_image"),
        ("berkeley_fanuc_manipulation", "image,wrist_image"),
        ("stanford_hydra_dataset_converted_externally_to_rlds", "image,wrist_image"),
        ("berkeley_autolab_ur5", "wrist_image"),
    ],
)
def test_open_xs_bgr_sets_are_doubted_until_the_user_says(name, cameras, tiny, tmp_path):
    datasets.rlds(tmp_path, datasets.episodes(1), name)
    data = shutil.move(tmp_path / name, tmp_path / "renamed")
    keys = ("null", "false", f"[{cameras}]")
    doubted, kept, swapped = (collect(tiny("smolvla"), data, f"dataset.bgr={k}") for k in keys)
    (warning,) = doubted.provenance["warnings"]
    assert "BGR" in warning and f"dataset.bgr=[{cameras}]" in warning
    assert kept.provenance["warnings"] == swapped.provenance["warnings"] == []
    assert kept.path != swapped.path
    for camera, frame in kept.observation(0).images.items():
        step = -1 if camera.rpartition(".")[2] in cameras.split(",") else 1
        assert np.array_equal(swapped.observation(0).images[camera], frame[..., ::step])


def test_a_bgr_camera_that_is_not_used_is_not_doubted(tiny, tmp_path):
    data = datasets.rlds(tmp_path / "data", datasets.episodes(1), "berkeley_autolab_ur5")
    samples = collect(tiny("smolvla"), data, "model.absent_cameras=[wrist_image]")
    assert not samples.provenance["warnings"]
    with pytest.raises(CalibError, match=r"no camera 'hand'; correct dataset\.bgr"):
        collect(tiny("smolvla"), data, "dataset.bgr=[hand]")


def test_a_feed_that_only_names_its_processor_prepares_whole_samples(tiny, libero):
    dataset = calib.open_dataset(libero, convention="libero")
    own = open_model({"plugin": "auto", "checkpoint": str(tiny("smolvla"))}).feed(dataset)
    plain = PolicyFeed(dataset, own.cameras)
    plain.processor = own.processor
    moment = Moment(Pick(0, (10,)), dataset.trajectory(0), seed=0)
    expected, sample = own.prepare(moment), plain.prepare(moment)
    assert list(sample) == list(expected) and sample["action_is_pad"].any()
    for name, array in sample.items():
        assert array.dtype == expected[name].dtype
        np.testing.assert_allclose(array, expected[name], atol=1e-6)


def test_embeddings_without_a_named_camera_are_warned_of(tiny, one_camera):
    embedded = ("content=embeddings", "targets_only=true")
    for keys, count in (((), 1), (("model.absent_cameras=[wrist_image]", "name=meant"), 0)):
        warnings = collect(tiny("smolvla"), one_camera, *embedded, *keys).provenance["warnings"]
        assert sum("model.absent_cameras=[wrist_image]" in text for text in warnings) == count
