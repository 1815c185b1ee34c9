"""Tiny policies in vla.cpp itself, against the same compact policies in torch."""

import numpy as np
import pytest

from calib.base.runtime import Runtime
from tests.support.observations import noise_for
from tests.support.targets import in_vla_cpp, needs_vla_cpp, square_observations, write
from tests.targets import runnable

pytestmark = needs_vla_cpp


@pytest.mark.parametrize(
    ("name", "side", "mode", "config"),
    [
        ("smolvla", 32, "MEAN_STD", {}),
        ("smolvla", 16, "MIN_MAX", {"resize_imgs_with_padding": [16, 16]}),
        ("smolvla", 48, "QUANTILES", {"resize_imgs_with_padding": [48, 48]}),
        ("smolvla", 32, "IDENTITY", {}),
        ("pi05", 224, "QUANTILES", {}),
        ("pi05", 224, "MEAN_STD", {}),
        ("openvla_oft", 224, "", {}),
    ],
)
def test_it_gives_the_compact_policys_actions(name, side, mode, config, tmp_path):
    path = runnable.set_mode(runnable.BUILDERS[name](tmp_path / "original", **config), mode)
    written = write("vla_cpp", path, tmp_path)
    policy = written.policy()
    observations = square_observations(policy.processor, side)
    seen = observations, [noise_for(policy, seed) for seed in range(len(observations))]
    expected = np.array(policy.act_on(*seen))
    rounding = np.linalg.norm(written.original.policy(Runtime()).act_on(*seen) - expected)
    difference = np.linalg.norm(in_vla_cpp(written.file, policy.processor, *seen) - expected)
    # ggml rounds activations to 8 bits, which is 16 times finer than these weights.
    assert difference < rounding / 4
