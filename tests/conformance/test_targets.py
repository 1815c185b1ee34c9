"""The targets against a header that vla.cpp ran, and against the runtimes where they are."""

import os
import subprocess

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from calib.contracts.observation import Observation
from tests.conformance.reference import POLICY, REFERENCE, assert_close, read
from tests.support.running import ROOT
from tests.support.targets import in_vla_cpp, needs_vla_cpp, read_gguf, show_difference, write

CAMERA, FLOATS = "observation.images.top", {"F32", "BF16"}


@pytest.fixture(scope="module")
def goldens():
    """Observations, their noise, and LeRobot's actions for the original."""
    folder = POLICY / "goldens"
    tensors = load_file(folder / "tensors.safetensors")
    observations = [
        Observation({CAMERA: np.array(Image.open(folder / case["image"]))}, state, case["task"])
        for case, state in zip(read(folder / "observations.json"), tensors["state"], strict=True)
    ]
    return observations, tensors["noise"], tensors["actions"]


@pytest.fixture(scope="module")
def for_vla_cpp(trained_policy, tmp_path_factory):
    return write("vla_cpp", trained_policy, tmp_path_factory.mktemp("vla_cpp"))


def test_the_header_is_one_that_vla_cpp_ran(for_vla_cpp):
    header = read(REFERENCE / "deployment/data/smolvla_header.json")
    keys, tensors = read_gguf(for_vla_cpp.file)
    assert {key: keys[key] for key in keys if not key.startswith("calib.")} == header["keys"]
    assert tensors.keys() == header["tensors"].keys()
    unread = {
        f"vlm.blk.7.{m}.weight" for m in ("attn_q", "attn_o", "ffn_gate", "ffn_up", "ffn_down")
    }
    for name, (shape, _, quantized) in header["tensors"].items():
        assert tensors[name].shape.tolist()[::-1] == shape, name
        allowed = FLOATS if quantized in FLOATS or name in unread else {"Q4_0"}
        assert tensors[name].tensor_type.name in allowed, name
    assert tensors["token_embd.weight"].tensor_type.name == "BF16"


@needs_vla_cpp
def test_vla_cpp_gives_lerobots_actions_from_unrounded_weights(trained_policy, goldens, tmp_path):
    """As closely as with the file of its own converter."""
    written, (*seen, expected) = write("vla_cpp", trained_policy, tmp_path, types={}), goldens
    found = in_vla_cpp(written.file, written.compact.processor(), *seen)
    show_difference("vla.cpp against the original", found, expected)
    assert_close(found, expected, 0.016)


@needs_vla_cpp
def test_vla_cpp_gives_the_compact_policys_actions(for_vla_cpp, goldens):
    """As closely as its own packed and expanded weights agree. ggml's rounding of activations
    makes the largest single difference vary by a third between builds, so the mean is judged."""
    policy, (*seen, original) = for_vla_cpp.policy(), goldens
    found, expected = in_vla_cpp(for_vla_cpp.file, policy.processor, *seen), policy.act_on(*seen)
    show_difference("vla.cpp against the compact policy", found, expected)
    show_difference("vla.cpp against the original", found, original)
    show_difference("The compact policy against the original", expected, original)
    assert np.sqrt(np.mean((found - expected) ** 2)) < 0.038


@pytest.mark.skipif("LEROBOT_PYTHON" not in os.environ, reason="LEROBOT_PYTHON is not set")
def test_lerobot_gives_the_compact_policys_actions(trained_policy, goldens, tmp_path):
    written, (observations, noise, _) = write("checkpoint", trained_policy, tmp_path), goldens
    given = {
        CAMERA: [one.images[CAMERA] for one in observations],
        "observation.state": [one.state for one in observations],
        "task": [one.task for one in observations],
    }
    np.savez("given.npz", noise=noise, **given)
    script = [os.environ["LEROBOT_PYTHON"], ROOT / "tests/targets/in_lerobot.py"]
    subprocess.run([*script, written.folder, "given.npz", "actions.npy"], check=True)
    found, expected = np.load("actions.npy"), written.policy().act_on(observations, noise)
    show_difference("LeRobot against the compact policy", found, expected)
    assert_close(found, expected, 1e-3)
