"""The conditions from the field that show only through a model, and sound data beside them."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from tests.conformance.reference import MODELS, POLICY, REFERENCE, assert_close, read, writable_copy

FIELD = REFERENCE / "field"


def collect(data, checkpoint=None, model="smolvla", *overrides):
    checkpoint = checkpoint or MODELS / model / "checkpoint"
    job = [
        f"model={model}",
        f"model.checkpoint={checkpoint}",
        f"model.base={MODELS}/{model}/backbone",
    ]
    few = ["sampler.episodes=1", "sampler.frames_per_episode=4", "dtype=float32"]
    return calib.collect(*job, "dataset=auto", f"dataset.path={FIELD / data}", *few, *overrides)


def doubts(samples):
    return " ".join(samples.provenance["warnings"])


@pytest.fixture
def checkpoint_of(tmp_path):
    def overlaid(case):
        folder = writable_copy(MODELS / "smolvla/checkpoint", tmp_path / "checkpoint")
        for file in (FIELD / case).glob("checkpoint/*"):
            shutil.copyfile(file, folder / file.name)
        return folder

    return overlaid


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        ("depth_in_name", ["depth_camera_rgb", "wrist"]),
        ("unmapped_camera/dataset", ["front", "side"]),
        ("image_and_top_image/dataset", ["image", "wrist45_image"]),
    ],
)
def test_cameras(data, expected, checkpoint_of):
    samples = collect(data, checkpoint_of(data.split("/")[0]))
    cameras = samples.provenance["datasets"][0]["cameras"].values()
    assert [camera.rpartition(".")[2] for camera in cameras] == expected


def test_stale_state_width(checkpoint_of):
    checkpoint = checkpoint_of("stale_state_width")
    stated = load_file(next(checkpoint.glob("policy_preprocessor_step*")))
    mean, std = (stated[f"observation.state.{name}"].numpy() for name in ("mean", "std"))
    dataset = calib.open_dataset(FIELD / "stale_state_width/dataset")
    samples = collect("stale_state_width/dataset", checkpoint)
    raw = dataset.signals(samples.frames["episode"][0].as_py()).state[0]
    assert_close(samples[0]["state"], (raw - mean) / std, 1e-6)
    with pytest.raises(CalibError, match="has 6 state values, and the model needs 8"):
        collect("stale_state_width/dataset_6", checkpoint)


def test_compiled_names(checkpoint_of):
    file = checkpoint_of("compiled_names") / "model.safetensors"
    change = read(FIELD / "compiled_names/tensor_prefix.json")
    tensors = load_file(file).items()
    save_file({n.replace(change["replace"], change["with"], 1): v for n, v in tensors}, file)
    plain, compiled = (collect("compiled_names/dataset", path)[0] for path in (None, file.parent))
    assert np.array_equal(plain["inputs_embeds"], compiled["inputs_embeds"])


def test_other_units():
    samples = collect("other_units/dataset")
    assert "The state of" in doubts(samples) and max(abs(s["state"]).max() for s in samples) > 100


def test_long_instruction():
    samples = collect("long_instruction", None, "pi05")
    assert len(samples[0]["input_ids"]) == 200 and "truncated" in doubts(samples)


@pytest.mark.parametrize("model", ["smolvla", "pi05"])
def test_data_that_fits_raises_no_warning(model):
    assert doubts(collect("other_units/matching", None, model)) == ""


def test_the_trained_policy_has_no_doubt_about_its_own_dataset(trained_policy):
    job = ["model=auto", f"model.checkpoint={trained_policy}", "dataset=auto"]
    every = ["sampler.episodes=-1", "sampler.frames_per_episode=1", "targets_only=true"]
    assert doubts(calib.collect(*job, f"dataset.path={POLICY}/dataset", *every)) == ""
