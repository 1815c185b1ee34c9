"""A policy that is changed in Python acts as changed, and is saved as it acts or not at all."""

from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.nn import kernels, ordinary
from calib.policy.latency import latencies
from tests.policy.conftest import BUILDERS
from tests.support import adapters
from tests.support.observations import noise_for, observe
from tests.support.running import edit_json
from tests.support.targets import compacted, model_at

NAME = "model.action_out_proj.weight"


@pytest.fixture(autouse=True)
def fast_paths_for_tiny_layers(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_PACKING", 1)


def act(policy):
    return policy.act_on([observe(policy)], [noise_for(policy)])[0]


def test_timing_a_policy_leaves_it_its_fast_layers(tiny):
    policy = calib.load_policy(tiny("smolvla"))
    kinds = list(map(type, policy.engine.network.modules()))
    assert {kernels.FastLinear, kernels.Linear} & set(kinds)
    latencies([policy], observe(policy), calls=1)
    assert list(map(type, policy.engine.network.modules())) == kinds


class Silent(torch.nn.Parameter):
    """A weight with a product of its own, as torchao's have."""

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **kwargs or {})
        return 0 * result if func is torch.nn.functional.linear else result


def make_silent(layer):
    layer.weight = Silent(layer.weight, requires_grad=False)


@pytest.mark.parametrize("name", [*BUILDERS, "openvla_oft_film"])
def test_every_weight_can_be_changed_and_saved(name, tiny):
    policy = calib.load_policy(tiny(name))
    before = act(policy)
    for parameter in policy.network.parameters():
        parameter.mul_(1.3).add_(0.01)
    changed = act(policy)
    assert not np.allclose(changed, before, atol=1e-3)
    again = calib.load_policy(policy.save("saved"))
    np.testing.assert_allclose(act(again), changed, atol=1e-4)
    ours, theirs = (dict(one.network.named_parameters()) for one in (policy, again))
    torch.testing.assert_close(theirs, ours, atol=0, rtol=0, check_dtype=False)
    assert sorted(Path().iterdir()) == [Path("saved")]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tool_that_asks_for_the_exact_type_finds_every_linear_layer(dtype, tiny):
    policy = calib.load_policy(tiny("smolvla"), dtype=dtype)
    before = act(policy)
    layers = [one for one in policy.network.modules() if hasattr(one, "in_features")]
    assert {type(layer) for layer in layers} == {torch.nn.Linear}
    np.testing.assert_allclose(act(policy), before, atol=1e-4 if dtype == "float32" else 0.1)


def test_the_fast_product_takes_no_call_that_somebody_else_waits_for(tiny, monkeypatch):
    policy, fast, seen = calib.load_policy(tiny("smolvla")), [], []
    monkeypatch.setattr(ordinary, "linear", lambda *a: fast.append(1) or kernels.linear(*a))

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    last = policy.network.action_out_proj
    with Counting():
        before = act(policy)
    assert not fast
    act(policy)
    assert len(fast) == seen.count(torch.nn.functional.linear) > 0
    last.weight.data = last.weight.T.contiguous().T
    np.testing.assert_allclose(act(policy), before, atol=1e-4)
    last.weight.data = last.weight.contiguous()
    make_silent(last)
    silent = act(policy)
    last.register_forward_hook(lambda _, x, y: 0 * y)
    assert np.array_equal(silent, act(policy))


def test_a_copy_is_changed_without_its_original(tiny):
    policy = calib.load_policy(tiny("smolvla"))
    other, before = deepcopy(policy), act(policy)
    other.network.action_out_proj.weight.mul_(2)
    assert np.array_equal(act(policy), before) and not np.allclose(act(other), before, atol=1e-2)


def test_a_hook_sees_a_layers_own_output_where_a_fused_kernel_would_run(tiny):
    policy, outputs = calib.load_policy(tiny("openvla_oft")), []
    layer = policy.network.projector.fc1
    layer.register_forward_hook(lambda _, inputs, y: outputs.append((inputs[0], y)))
    act(policy)
    ((x, y),) = outputs
    torch.testing.assert_close(y, x @ layer.weight.T + layer.bias, atol=1e-4, rtol=1e-4)


def test_a_hook_reaches_qwens_patch_embedding(tiny):
    policy, calls = calib.load_policy(tiny("groot")), []
    before = act(policy)
    policy.network.tower.patch_embed.proj.register_forward_hook(lambda *_: calls.append(1))
    np.testing.assert_allclose(act(policy), before, atol=1e-4)
    assert calls


@pytest.mark.parametrize("is_compact", [False, True])
def test_a_plugins_hooks_outlive_loading(is_compact, tiny, tmp_path):
    model, calls = model_at(tiny("smolvla")), []
    if is_compact:
        model = compacted(model, tmp_path / "compact", {NAME: "Q8_0"})
    build = model.build

    def hooked_build(use):
        network = build(use)
        network.action_out_proj.register_forward_hook(lambda *_: calls.append(1))
        return network

    model.build = hooked_build
    act(model.policy(Runtime()))
    assert len(calls) == 2


def test_only_changed_tensors_are_written_anew(tiny):
    policy = calib.load_policy(tiny("smolvla"), dtype="bfloat16")
    policy.network.get_parameter(NAME).div_(3)
    before, after = (
        load_file(f / "model.safetensors") for f in (tiny("smolvla"), policy.save("a"))
    )
    assert torch.equal(after.pop(NAME), before.pop(NAME).float() / 3)
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_an_adapter_is_saved_merged(tiny, tmp_path):
    policy = calib.load_policy(adapters.fine_tune(tiny("smolvla"), tmp_path)[0])
    saved = policy.save("saved")
    assert not list(saved.glob("adapter*"))
    np.testing.assert_allclose(act(calib.load_policy(saved)), act(policy), atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda n: n.action_in_proj.register_forward_pre_hook(lambda *_: None), "hooks on"),
        (lambda n: setattr(n.action_in_proj, "forward", abs), "hooks on"),
        (lambda n: setattr(n.expert.layers[0].self_attn, "attend", abs), "hooks on.*attn.attend"),
        (lambda n: setattr(n, "step", abs), "hooks on step"),
        (lambda n: make_silent(n.action_in_proj), "differs.*action_in_proj.weight"),
        (lambda n: n.expert.layers.pop(1), "differs.*layers.1"),
        (lambda n: setattr(n.expert, "norm", torch.nn.Identity()), "differs.*norm"),
        (lambda n: setattr(n.expert.norm, "variance_epsilon", 1.0), "differs.*variance_epsilon"),
        (lambda n: n.expert.rotary.inv_freq.mul_(2), "differs.*inv_freq"),
        (lambda n: n.action_in_proj.weight.div_(0), "NaN or infinity"),
    ],
)
def test_what_no_checkpoint_can_hold_is_refused(change, message, tiny):
    policy = calib.load_policy(tiny("smolvla"))
    change(policy.network)
    with pytest.raises(CalibError, match=message):
        policy.save("saved")
    assert not list(Path().iterdir())
    if "hooks" in message:
        assert (policy.save("saved", drop_hooks=True) / "config.json").is_file()


def test_a_full_folder_a_compact_policy_and_a_broken_tie_are_refused(tiny, copy, tmp_path):
    with pytest.raises(CalibError, match="exists already"):
        calib.load_policy(tiny("smolvla")).save(tiny("smolvla"))
    compacted(model_at(tiny("smolvla")), tmp_path / "compact", {NAME: "Q8_0"})
    with pytest.raises(CalibError, match="target=checkpoint"):
        calib.load_policy(tmp_path / "compact").save("saved")
    tensors = load_file(file := copy("smolvlm") / "model.safetensors")
    save_file({n: t.clone() for n, t in tensors.items() if n != "lm_head.weight"}, file)
    edit_json(file.with_name("config.json"), tie_word_embeddings=True)
    policy = calib.load_policy(file.parent)
    policy.network.lm_head.weight.mul_(2)
    with pytest.raises(CalibError, match="one tensor in this checkpoint"):
        policy.save("saved")
    policy.network.table.weight.mul_(2)
    np.testing.assert_allclose(act(calib.load_policy(policy.save("saved"))), act(policy), atol=1e-4)
