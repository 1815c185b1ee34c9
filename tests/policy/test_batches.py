"""Samples that run together give the answers that each gives alone."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import calib
from calib.contracts.engine import alike
from tests.policy.conftest import BUILDERS
from tests.support.observations import noise_for, observe
from tests.support.targets import model_at

VARIANTS = {"openvla_oft_film": {}, "openvla_oft_diffusion": {"num_steps": 2}}


def with_a_smaller_last_camera(seen):
    *others, (name, image) = seen.images.items()
    return replace(seen, images={**dict(others), name: image[..., :20, :44, :]})


@pytest.mark.parametrize("name", [*BUILDERS, *VARIANTS])
def test_a_batch_of_equal_shapes_with_cameras_of_different_sizes(name, tiny):
    exact, rough = (
        calib.load_policy(tiny(name), dtype=dtype, **VARIANTS.get(name, {}))
        for dtype in ("float32", "bfloat16")
    )
    seen = [with_a_smaller_last_camera(observe(exact, seed)) for seed in range(2)]
    if name == "pi05":  # The length of its prompt depends on the state.
        seen[1] = replace(seen[1], state=seen[0].state)
    batch = [exact.processor.inputs(one, noise_for(exact, n)) for n, one in enumerate(seen)]
    assert alike(batch) == [[0, 1]]
    together = np.array(exact.answer(batch))
    np.testing.assert_allclose([exact.answer([one])[0] for one in batch], together, atol=1e-4)
    error = np.linalg.norm(rough.answer(batch) - together) / np.linalg.norm(together)
    assert error < 0.1 or name in ("openvla_autoregressive", "openvla_oft_diffusion")  # They jump.


@pytest.mark.parametrize("name", ["openvla_oft", "openvla_autoregressive", *VARIANTS])
def test_padding_changes_none_of_openvlas_answers(name, tiny):
    model = model_at(tiny(name), **VARIANTS.get(name, {}))
    policy = calib.load_policy(tiny(name), **VARIANTS.get(name, {}))
    seen = [observe(policy, seed, "push the cup " * (1 + seed)) for seed in range(2)]
    batch = [policy.processor.inputs(one, noise_for(policy, n)) for n, one in enumerate(seen)]
    padded, expected = policy.network.of_equal_length(batch), policy.answer(batch)
    assert (len(alike(batch)), len(alike(padded))) == (2, 1)
    np.testing.assert_allclose(policy.answer(padded), expected, atol=1e-4)

    with torch.no_grad():
        embedded = policy.engine.embeddings(batch)
    samples = [inputs.sample | own for inputs, own in zip(batch, embedded, strict=True)]
    language = model.language_model()
    for sample, together, actions in zip(samples, language.predict(samples), expected, strict=True):
        (alone,) = language.predict([sample])
        np.testing.assert_allclose(together.hidden, alone.hidden, atol=1e-4)
        np.testing.assert_allclose(together.actions, actions, atol=1e-4)
