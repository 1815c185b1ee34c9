"""GR00T N1.7 against upstream: its pictures, its rows, and a robot's actions."""

import hashlib
import shutil

import numpy as np
import pytest
from PIL import Image

import calib
from calib.contracts.observation import Observation
from calib.processing.resizing import resize
from tests.conformance.reference import MODELS, assert_close, read, writable_copy
from tests.conformance.test_models import stored
from tests.support.running import edit_json
from tests.support.targets import model_at

CASES = MODELS / "groot"


def checkpoint_of(case, folder):
    checkpoint = writable_copy(CASES / case["checkpoint"], folder / "checkpoint")
    if case["checkpoint"].endswith("absolute"):
        shutil.copyfile(
            CASES / "checkpoint_lerobot/model.safetensors", checkpoint / "model.safetensors"
        )
    if changes := case["processor_overrides"]:
        file = checkpoint / "processor_config.json"
        edit_json(file, processor_kwargs=read(file)["processor_kwargs"] | changes)
    return checkpoint


@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        *[("basic", "bin"), ("libero", "safetensors"), ("droid", "bin")],
        *[("lerobot", "safetensors"), ("lerobot_absolute", "bin")],
    ],
)
def test_groot(name, format_name, tmp_path):
    folder = CASES / name
    case, golden = read(folder / "input.json"), np.load(folder / "golden.npz")
    checkpoint = checkpoint_of(case, tmp_path)
    options = {"base": str(CASES / "backbone"), "base_model": str(CASES / "checkpoint")}
    options["embodiment"] = case["embodiment_tag"]
    policy = calib.load_policy(checkpoint, **options)
    images = {
        camera: np.stack([Image.open(folder / f).convert("RGB") for f in np.atleast_1d(files)])
        for camera, files in reversed(case["images"].items())
    }
    state, noise = np.float32(case["state"]["observation.state"]), np.load(folder / case["noise"])
    assert_close(policy.act(images, state, case["task"], noise), golden["actions"], 3e-4)

    processor = policy.processor
    inputs = processor.inputs(Observation(images, state, case["task"]), noise)
    about = read(folder / "golden.json")
    shown = zip(inputs.pictures, about["image_sizes"], about["image_sha256"], strict=True)
    for picture, size, digest in shown:
        assert hashlib.sha256(resize(picture, size, "bicubic").tobytes()).hexdigest() == digest
    targets = processor.normalized(np.float32(case["action"]["action"])[: processor.chunk], state)
    is_real = ~np.array(case["action_is_pad"][: processor.chunk])
    assert_close(
        targets[is_real], golden["train_actions_normalized"][: len(is_real)][is_real], 1e-4
    )

    model = model_at(checkpoint, **options)
    sample, prediction = stored(model, inputs.sample, vars(inputs), format_name, tmp_path)
    for key in ("input_ids", "position_ids", "image_grid_thw"):
        assert np.array_equal(sample[key], golden[key]), key
    assert_close(sample["state"], golden["state_normalized"][: len(state)], 1e-5)
    assert_close(sample["inputs_embeds"], golden["inputs_embeds"], 1e-4)
    assert_close(sample["deepstack"][:, ::8], golden["deepstack_every8"], 1e-4)
    assert_close(prediction.hidden, golden["backbone_features"], 1e-4)
    assert_close(prediction.actions, golden["actions"], 3e-4)
