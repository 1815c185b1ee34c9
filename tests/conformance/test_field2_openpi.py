"""The field's checkpoints that are in another layout, or list more than a policy reads."""

import runpy

import numpy as np
import pytest

import calib
from calib import CalibError
from tests.conformance.reference import MODELS, REFERENCE
from tests.support.observations import noise_for, observe

CASES = REFERENCE / "field2"


def build(case, output, twin=False):
    return runpy.run_path(str(CASES / "build.py"))["build"](CASES / case, output, twin)


def answer(policy):
    seen = observe(policy)
    return policy.act(seen.images, seen.state, seen.task, noise_for(policy))


def test_action_parts(tmp_path):
    folders = (build("action_parts", tmp_path / str(twin), twin) for twin in (False, True))
    base = MODELS / "smolvla/backbone"
    np.testing.assert_array_equal(*(answer(calib.load_policy(f, base=base)) for f in folders))


def test_openpi_conversion(tmp_path):
    checkpoint = build("openpi_conversion", tmp_path / "converted")
    with pytest.raises(CalibError, match=r"openpi's layout.*model\.openpi_config"):
        calib.load_policy(checkpoint)
    policy = calib.load_policy(
        checkpoint, openpi_config="pi05_libero", base=MODELS / "pi05/backbone"
    )
    assert (policy.cameras, answer(policy).shape) == (["image", "wrist_image"], (10, 7))
