"""Sets go straight into a policy, and `calib.activations` shows what its layers get."""

import gc
import threading
from collections import defaultdict
from fnmatch import fnmatch

import numpy as np
import pytest
import torch

import calib
from calib import CalibError, Segment
from calib.base.notices import recording
from calib.nn import kernels
from calib.nn.changes import hooked
from calib.policy import weights
from tests.policy.conftest import BUILDERS
from tests.support import groot

TEXT, IMAGE, STATE, ACTION, VALUE, TIME = Segment
KINDS = {
    "openvla_oft": {"*proprio*fc1": {STATE}, "*featurizer*qkv": {IMAGE}, "action_head*": {ACTION}},
    "openvla_oft_film": {"*.scale": {TEXT}, "*.block.attn.qkv": {IMAGE}},
    "openvla_oft_diffusion": {"noisy*": {ACTION}, "*.q_proj": {TEXT, IMAGE, STATE, ACTION, TIME}},
    "openvla_autoregressive": {"*lm_head": {ACTION}, "*.q_proj": {TEXT, IMAGE, ACTION}},
    "smolvlm": {"lm_head": {TEXT}, "*connector*": {IMAGE}},
    "smolvla": {"*expert.layers.1.*k_proj": {TEXT, IMAGE, STATE}, "*lm_expert*mlp*": {ACTION}},
    "pi0": {"*gemma_expert*q_proj": {STATE, ACTION}, "*state_proj": {STATE}},
    "pi05": {"*.dense": {TIME}, "*time_mlp*": {TIME}, "*gemma_expert*q_proj": {ACTION}},
    "groot": {
        "*.model.*.0.attn1.to_k": {TEXT},
        "*head.model.*.ff.*": {STATE, ACTION},
    },
    "eo1": {"*action_*": {ACTION}, "*.self_attn.q_proj": {TEXT, IMAGE, STATE, ACTION}},
    "rynnvalue": {"value_heads*": {VALUE}, "*merger*": {IMAGE}},
}


@pytest.fixture(autouse=True)
def fast_paths_for_tiny_layers(monkeypatch):
    monkeypatch.setattr(kernels, "_WORTH_PACKING", 1)


@pytest.fixture
def observed(set_of):
    """Frames of two instructions, whose lengths differ."""
    more = ("content=observations", "sampler.episodes=2")
    return lambda checkpoint, *overrides: set_of(checkpoint, *more, *overrides)


def by_layer(calls):
    found = defaultdict(list)
    for name, x, *_ in calls:
        found[name].append(x.reshape(-1, x.shape[-1]))
    return {name: torch.cat(own) for name, own in found.items()}


@pytest.mark.parametrize("name", KINDS)
def test_every_layers_input_is_what_a_plain_hook_sees(name, tiny, observed):
    assert BUILDERS.keys() <= KINDS.keys()
    keys = {"num_steps": 2} if "diffusion" in name else {}
    policy, seen = calib.load_policy(tiny(name), **keys), observed(tiny(name))[::2]
    calls = list(calib.activations(policy, seen, segments=True))
    streamed = by_layer(calib.activations(tiny(name), seen, unpack=True, **keys))
    assert not hooked(policy.network)
    assert all(kinds.shape == x.shape[:1] for _, x, kinds in calls)
    for pattern, expected in KINDS[name].items():
        kinds = [kinds for layer, _, kinds in calls if fnmatch(layer, pattern)]
        assert set(torch.cat(kinds).tolist()) == expected, pattern

    plain, layers = [], dict(policy.network.named_modules())
    layers = {n: layer for n, layer in layers.items() if isinstance(layer, torch.nn.Linear)}
    for n, layer in layers.items():
        layer.register_forward_pre_hook(lambda _, inputs, n=n: plain.append((n, inputs[0])))
    policy.act_on(seen)
    assert by_layer(plain).keys() == layers.keys()
    torch.testing.assert_close(by_layer(calls), by_layer(plain), atol=0, rtol=0)
    torch.testing.assert_close(streamed, by_layer(plain), atol=1e-4, rtol=1e-4)


def test_groots_flow_reads_the_text_and_the_images_by_turns(observed, tmp_path):
    checkpoint = groot.native(tmp_path / "deep", depth=4)
    seen = observed(checkpoint)[:1]
    calls = calib.activations(checkpoint, seen, "*head.model.*.[02].attn1.to_k", segments=True)
    text, images = (kinds.tolist() for _, _, kinds in calls)
    assert sorted(calib.load_policy(checkpoint).inputs(seen[0]).sample["segments"]) == text + images


def test_no_token_is_padding_and_embeddings_give_the_language_models_inputs(tiny, set_of, observed):
    checkpoint, layer = tiny("pi0"), "*language_model.layers.0.mlp.down_proj"
    policy, seen = calib.load_policy(checkpoint), observed(checkpoint)
    embedded = set_of(checkpoint, "sampler.episodes=2")
    assert len(set(seen.frames["seq_len"].to_pylist())) > 1
    with recording() as warnings:
        for samples in (seen, embedded):
            _, x, kinds = zip(
                *calib.activations(policy, samples, layer, segments=True), strict=True
            )
            assert torch.cat(kinds).tolist() == [k for one in embedded for k in one["segments"]]
    assert not warnings
    (expected,) = by_layer(calib.activations(policy, seen, layer, batch_size=1)).values()
    torch.testing.assert_close(torch.cat(x), expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(CalibError, match="content=observations"):
        list(calib.activations(policy, embedded, [layer, "*vision_tower*"]))
    with pytest.raises(CalibError, match="embeddings of width"):
        calib.activations(tiny("openvla_oft"), embedded)
    with recording() as warnings:
        calib.activations(tiny("pi05"), embedded)
    assert "was embedded by" in warnings[0]


def test_a_checkpoint_holds_one_block_and_no_activation_is_kept(tiny, observed, monkeypatch):
    networks, streamed = [], weights.streamed
    monkeypatch.setattr(weights, "streamed", lambda *a: networks.append(a[0]) or streamed(*a))
    seen, alive = observed(tiny("smolvla")), []
    for name, _ in calib.activations(tiny("smolvla"), seen, "*.down_proj", batch_size=1):
        (network,) = networks
        held = {network.block_of(n) for n, p in network.named_parameters() if not p.is_meta}
        assert held - {None} == {network.block_of(name)}
        if "text_model" in name:
            alive.append(sum(type(one) is torch.Tensor for one in gc.get_objects()))
    assert len(alive) == len(seen) and alive[1] >= alive[-1]


def test_the_loop_may_use_the_policy_change_x_and_stop_early(tiny, observed):
    policy, seen = calib.load_policy(tiny("smolvla")), observed(tiny("smolvla"))[:1]
    expected, threads = by_layer(calib.activations(policy, seen)), threading.active_count()
    for name, x in calib.activations(policy, seen, "*text_model*"):
        assert torch.equal(x, expected[name])
        policy.network.get_submodule(name)(x.zero_().requires_grad_()).sum().backward()
    for _ in calib.activations(policy, seen):
        break
    assert not hooked(policy.network) and threading.active_count() == threads
    policy.network.action_out_proj.register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        list(calib.activations(policy, seen))


def test_mistakes_are_refused_at_the_call(tiny, observed):
    policy, seen = calib.load_policy(tiny("smolvla")), observed(tiny("smolvla"))
    for message, samples, keys in (
        (r"Did you mean '\*down_proj\*'", seen, {"layers": "down_proj"}),
        ("no samples", seen.where(step=-1), {}),
        ("no samples", seen[0], {}),
        ("batch_size=0", seen, {"batch_size": 0}),
        ("loaded already", seen, {"dtype": "bfloat16"}),
    ):
        with pytest.raises(CalibError, match=message):
            calib.activations(policy, samples, **keys)


def test_a_set_and_its_parts_act_with_the_stored_noise(tiny, observed, set_of):
    policy, seen = calib.load_policy(tiny("smolvla")), observed(tiny("smolvla"))
    frames = [calib.Observation(o.images, o.state, o.task) for o in map(seen.observation, range(4))]
    expected = np.stack(policy.act_on(frames, [sample["noise"] for sample in seen]))
    later = seen.where(step=lambda step: step > 0)
    for part, rows in (
        (seen, range(4)),
        (seen[1:3], [1, 2]),
        (later, later.rows),
        ([seen[3], later.observation(0), seen[:2].observation(-1)], [3, later.rows[0], 1]),
    ):
        np.testing.assert_allclose(policy.act_on(part), expected[list(rows)], atol=1e-5)
    other = policy.act_on(seen[:1], [seen[1]["noise"]])
    assert not np.allclose(other, expected[:1], atol=1e-2)
    with pytest.raises(CalibError, match="Add content=observations"):
        policy.act_on(set_of(tiny("smolvla")))
    with pytest.raises(CalibError, match="is no observation"):
        policy.act_on(seen[0])


def test_a_set_of_another_family_gives_the_same_actions_each_time(tiny, observed):
    policy, seen = calib.load_policy(tiny("smolvla")), observed(tiny("groot"))
    assert seen[0]["noise"].shape != policy.processor.noise_shape
    np.testing.assert_allclose(policy.act_on(seen[1:]), policy.act_on(seen)[1:], atol=1e-5)


def test_a_full_memory_names_a_smaller_batch(tiny, observed):
    policy, seen = calib.load_policy(tiny("smolvla")), observed(tiny("smolvla"))
    policy.network.tower.encoder.register_forward_pre_hook(lambda *_: torch.empty(2**60))
    with pytest.raises(CalibError, match=r"ran out of memory.*batch_size=2"):
        next(calib.activations(policy, seen, batch_size=4))
