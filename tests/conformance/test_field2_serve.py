"""The cases of `field2` that are requests to a server."""

import runpy

import numpy as np
import pytest

from tests.conformance.reference import MODELS, REFERENCE, read
from tests.serve.robots import robot_of

FIELD = REFERENCE / "field2"


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    checkpoint = tmp_path_factory.mktemp("field2") / "checkpoint"
    runpy.run_path(str(FIELD / "build.py"))["build"](FIELD / "padded_frames", checkpoint)
    with robot_of(checkpoint, model={"base": str(MODELS / "smolvla/backbone")}) as robot:
        yield robot


@pytest.fixture
def plain():
    random = np.random.default_rng(0)
    frames = random.integers(0, 256, (2, 168, 224, 3), np.uint8)
    return {
        "images": dict(zip(("image", "image2"), frames, strict=True)),
        "state": random.uniform(-0.1, 0.1, 8),
        "prompt": "put the cube in the tray",
        "noise": random.standard_normal((10, 32), np.float32),
    }


def test_padded_frames(robot, plain, caplog):
    padded = {k: np.pad(v, [(28, 28), (0, 0), (0, 0)]) for k, v in plain["images"].items()}
    assert np.array_equal(robot.infer(plain | {"images": padded}), robot.infer(plain))
    assert "aspect ratio" not in caplog.text
    robot.infer(plain | {"images": {k: v[:, :168] for k, v in plain["images"].items()}})
    assert "aspect ratio" in caplog.text


def test_text_array(robot, plain):
    arrays = read(FIELD / "text_array/request.json")["arrays"]
    asked = plain | {key: np.array(text) for key, text in arrays.items()}
    assert np.array_equal(robot.infer(asked), robot.infer(plain))
