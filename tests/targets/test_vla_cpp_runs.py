"""Tiny policies in vla.cpp itself, against the same compact policies in torch."""

import numpy as np
import pytest

from calib.base.runtime import Runtime
from tests.support.observations import noise_for
from tests.support.targets import (
    in_vla_cpp,
    needs_vla_cpp,
    show_difference,
    square_observations,
    write,
)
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
        ("gr00t_n1_7", 64, "", {}),
    ],
)
def test_it_gives_the_compact_policys_actions(name, side, mode, config, tmp_path):
    path = runnable.set_mode(runnable.BUILDERS[name](tmp_path / "original", **config), mode)
    written = write("vla_cpp", path, tmp_path)
    policy = written.policy()
    observations = square_observations(policy.processor, side)
    seen = observations, [noise_for(policy, seed) for seed in range(len(observations))]
    expected = np.array(policy.act_on(*seen))
    original = written.original.policy(Runtime()).act_on(*seen)
    found = in_vla_cpp(written.file, policy.processor, *seen)
    show_difference("vla.cpp against the compact policy", found, expected)
    show_difference("The original against the compact policy", original, expected)
    # ggml rounds activations to 8 bits, which is 16 times finer than these weights.
    assert np.linalg.norm(found - expected) < np.linalg.norm(original - expected) / 4


@pytest.mark.parametrize(("name", "side"), [("pi0", 224), ("gr00t_n1_7", 64)])
def test_float_weights_give_the_originals_actions(name, side, tmp_path):
    written = write("vla_cpp", runnable.BUILDERS[name](tmp_path / "original"), tmp_path, types={})
    policy = written.original.policy(Runtime())
    observations = square_observations(policy.processor, side)
    seen = observations, [noise_for(policy, seed) for seed in range(len(observations))]
    answers = [policy.act_on(*seen)]
    if name == "pi0":  # As 0.3.0 scales the image rows, and later releases do not.
        policy.network.projector.register_forward_hook(lambda _, __, y: y / y.shape[-1] ** 0.5)
        answers.append(policy.act_on(*seen))
    found = in_vla_cpp(written.file, policy.processor, *seen)
    for what, answer in zip(("the original", "it with scaled rows"), answers, strict=False):
        show_difference(f"vla.cpp against {what}", found, answer)
    errors = sorted(np.linalg.norm(found - one) / np.linalg.norm(one) for one in answers)
    assert errors[0] < 0.02 and all(errors[0] < other / 4 for other in errors[1:])
