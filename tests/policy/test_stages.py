"""Each family's three stages export, and nothing in the loop is computed twice."""

from collections import Counter

import numpy as np
import pytest
import torch

import calib
from calib.base.runtime import Runtime
from calib.policy.policy import Policy
from calib.testing.export import ExportingEngine
from tests.policy.conftest import BUILDERS
from tests.support.observations import noise_for, observe
from tests.support.running import ROOT, succeed
from tests.support.targets import model_at

FLOWS = ["smolvla", "pi0", "pi05", "groot", "eo1"]


@pytest.mark.parametrize("name", [*BUILDERS, "openvla_oft_film", "openvla_oft_diffusion"])
def test_the_exported_stages_give_the_eager_actions_for_any_instruction(name, tiny):
    steps = {"num_steps": 2} if name in (*FLOWS, "openvla_oft_diffusion") else {}
    eager = model_at(tiny(name), **steps).policy(Runtime(), fast=False)
    exported = Policy(eager.processor, ExportingEngine(eager.network))
    for seed, task in enumerate(["open the drawer", "push the cup and then open the drawer"]):
        seen, noise = [observe(eager, seed, task)], [noise_for(eager, seed)]
        expected = eager.act_on(seen, noise)[0]
        np.testing.assert_allclose(exported.act_on(seen, noise)[0], expected, rtol=0, atol=1e-4)
    assert exported.engine.programs.keys() >= {"embed", "prefill"}
    assert "step" in exported.engine.programs or name == "smolvlm"


@pytest.mark.parametrize("name", FLOWS)
def test_what_the_noise_does_not_change_is_computed_once(name, tiny):
    policy, seen = calib.load_policy(tiny(name), num_steps=3), []
    for path, layer in policy.network.named_modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_pre_hook(
                lambda _, x, path=path: seen.append((path, x[0].numpy().tobytes()))
            )
    for seed in range(2):
        policy.act_on([observe(policy)], [noise_for(policy, seed)])
    calls = Counter(path for path, _ in seen)
    whatever_the_noise = {path for (path, _), count in Counter(seen).items() if count > 1}
    looped = {path for path, count in calls.items() if count >= 2 * 3}
    # EO-1's decoder and pi0's expert also run once before the loop, on other tokens.
    once_before = {path for path in looped if calls[path] == 2 * 4}
    assert looped and not (looped - once_before) & whatever_the_noise


@pytest.mark.parametrize("name", FLOWS)
def test_num_steps_is_the_checkpoints_unless_it_is_given(name, tiny):
    usual = model_at(tiny(name)).num_steps
    policies = [calib.load_policy(tiny(name), num_steps=count) for count in (None, usual, 1)]
    default, same, quick = (p.act_on([observe(p)], [noise_for(p)])[0] for p in policies)
    assert np.array_equal(default, same) and not np.allclose(default, quick, atol=1e-3)


def test_num_steps_is_refused_for_a_policy_that_takes_none(tiny):
    with pytest.raises(calib.CalibError, match=r"Leave out model\.num_steps"):
        calib.load_policy(tiny("openvla_oft"), num_steps=2)


def test_a_policy_and_the_processors_import_no_torch(tiny):
    script = f"""
import sys
import numpy as np
from calib.contracts.observation import Observation
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
for path in {[str(tiny(name)) for name in (*FLOWS, "openvla_autoregressive")]}:
    processor = open_model(dict(plugin="auto", checkpoint=path)).processor()
    images = dict.fromkeys(Policy(processor, None).cameras, np.ones((40, 48, 3), np.uint8))
    state, noise = np.zeros(processor.state_width or 0), np.zeros(processor.noise_shape or 0)
    inputs = processor.inputs(Observation(images, state, "go"), noise if noise.size else None)
    assert inputs.arrays().keys() > inputs.sample.keys()
assert not {{"torch", "transformers"}} & set(sys.modules)
"""
    succeed("-c", script, cwd=ROOT, fresh=True)
