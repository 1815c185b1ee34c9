"""One forward pass for sets, acting and gradients, in every family."""

import numpy as np
import pytest
import torch

import calib
from calib.base.runtime import Runtime
from calib.contracts.engine import answers
from calib.contracts.model import Moment
from calib.contracts.sampler import Pick
from calib.policy.recognition import open_model
from calib.policy.weights import load, streamed
from tests.support.observations import embeddings, noise_for, observe, outputs


def model_at(path):
    return open_model({"plugin": "auto", "checkpoint": str(path)})


def test_gradients_reach_every_matrix_and_agree_with_finite_differences(family, tiny):
    model = model_at(tiny(family))
    policy, network = model.policy(Runtime()), model.network("calibrate")
    load(network, Runtime(), fast=False).float().requires_grad_()
    batch = [policy.processor.inputs(observe(policy), noise_for(policy))]
    (answer,) = outputs(network, batch)
    weighting = torch.randn(answer.shape, generator=torch.Generator().manual_seed(0))
    (answer * weighting).sum().backward()
    matrices = {name: value for name, value in network.named_parameters() if value.ndim > 1}
    assert [n for n, value in matrices.items() if value.grad is None or not value.grad.any()] == []

    blocks = [names[end] for names in network.parts.values() for end in (0, -1)]
    for name in sorted({next(n for n in matrices if n.startswith(f"{b}.")) for b in blocks}):
        value, slope = matrices[name], float(matrices[name].grad.norm())
        with torch.no_grad():
            # The answer moves by a thousandth: far above float32's noise, and still nearly linear.
            length, own, ends = min(1e-3 * float(answer.norm()) / slope, 0.02), value.clone(), []
            for sign in (1, -1):
                value.copy_(own + sign * length * value.grad / slope)
                (moved,) = outputs(network, batch)
                ends.append(float((moved.double() * weighting).sum()))
            value.copy_(own)
        assert (ends[0] - ends[1]) / (2 * length) == pytest.approx(slope, 0.01), name


def test_parameters_have_the_checkpoints_names_and_every_linear_layer_is_in_one_block(family, tiny):
    model = model_at(tiny(family))
    network = model.network()
    for name, parameter in network.named_parameters():
        assert parameter.is_meta and model.tensors.shape(name) == parameter.shape
    assert all(network.parts.values()) and len(set(network.blocks)) == len(network.blocks)
    for name, module in network.named_modules():
        assert network.block_of(name) or not isinstance(module, torch.nn.Linear), name


def test_an_answer_does_not_depend_on_its_batch(family, tiny):
    policy = calib.load_policy(tiny(family))
    seen = [observe(policy, seed, "push the cup " * (1 + seed)) for seed in range(3)]
    noises = [noise_for(policy, seed) for seed in range(3)]
    together = policy.act_on(seen, noises)
    for one, noise, answer in zip(seen, noises, together, strict=True):
        np.testing.assert_allclose(
            policy.act(one.images, one.state, one.task, noise), answer, atol=1e-4
        )
    assert not np.allclose(together[0], together[1], atol=1e-3)


def test_a_replayed_sample_gives_the_policys_own_answer(family, tiny, libero):
    model = model_at(tiny(family))
    where = {"model": {"checkpoint": tiny(family)}, "dataset": {"path": libero}}
    quick = ["sampler.episodes=1", "sampler.frames_per_episode=1", "dtype=float32"]
    samples = calib.collect("model=auto", "dataset=libero_spatial", *quick, **where)
    (row,) = samples.frames.to_pylist()
    feed = model.feed(calib.open_dataset(libero, convention="libero"))
    moment = Moment(
        Pick(row["episode"], (row["step"],)), feed.dataset.trajectory(row["episode"]), 0
    )
    policy = model.policy(Runtime(), feed.processor)
    (answer,) = policy.act_on(
        [feed.observation(moment, feed.frames([moment]))], [samples[0].get("noise")]
    )
    (replayed,) = model.language_model().predict(samples)
    expected = getattr(replayed, policy.processor.answer).reshape(answer.shape)
    np.testing.assert_allclose(answer, expected, atol=1e-4)


def test_a_streamed_network_holds_one_block_and_gives_the_same_answer(family, tiny):
    model = model_at(tiny(family))
    policy, network = model.policy(Runtime(), fast=False), model.network()
    streamed(network, Runtime())
    batch = [policy.processor.inputs(observe(policy), noise_for(policy))]
    with torch.no_grad():
        assert torch.equal(*outputs(network, batch), *outputs(policy.network, batch))
    held = {network.block_of(name) for name, p in network.named_parameters() if not p.is_meta}
    assert len(held - {None}) == 1


def test_bfloat16_gives_nearly_the_same_answer(family, tiny):
    exact, rough = (calib.load_policy(tiny(family), dtype=t) for t in ("float32", "bfloat16"))
    batch = [exact.processor.inputs(observe(exact), noise_for(exact))]
    with torch.no_grad():
        model, types = model_at(tiny(family)), ("float32", "bfloat16")
        networks = (load(model.network("calibrate"), Runtime(dtype=t)) for t in types)
        a, b = (outputs(network, batch)[0][0].float() for network in networks)
    assert 0 < (a - b).norm() < 0.1 * a.norm() and rough.nbytes < exact.nbytes


def test_plain_openvla_decodes_each_token_from_its_own_earlier_ones(tiny):
    from transformers import LlamaConfig, LlamaForCausalLM

    from calib.plugins.models.openvla.actions import BIN_CENTRES

    model = model_at(tiny("openvla_autoregressive"))
    policy = model.policy(Runtime(), fast=False)
    llama = LlamaForCausalLM(LlamaConfig(**model.config["text_config"]))
    own = policy.network.state_dict()
    llama.load_state_dict({name: own[f"language_model.{name}"] for name in llama.state_dict()})
    seen = observe(policy)
    inputs = policy.processor.inputs(seen)
    with torch.no_grad():
        prompt = torch.tensor(embeddings(policy, [inputs])[0][None, :-8])
        ids = llama.generate(inputs_embeds=prompt, max_new_tokens=7, do_sample=False)[0]
        (decoded,) = answers(policy.engine, [inputs], ["tokens"])
    assert decoded["tokens"].tolist() == ids.tolist() and len(set(ids.tolist())) > 1
    expected = BIN_CENTRES[np.clip(31999 - ids.numpy(), 0, 254)] * ([1.5] * 6 + [1])
    np.testing.assert_allclose(policy.act(seen.images, task=seen.task)[0], expected, atol=1e-6)


def test_a_network_loaded_for_inference_refuses_gradients():
    from calib.nn.kernels import use_fast_linears

    use_fast_linears(layer := torch.nn.Linear(192, 192))
    with pytest.raises(RuntimeError, match="fast=False"):
        layer(torch.ones(1, 192, requires_grad=True))


def test_text_rows_are_looked_up_again_in_a_replaced_table(family, tiny, libero):
    where = {"model": {"checkpoint": tiny(family)}, "dataset": {"path": libero}}
    quick = ["sampler.episodes=1", "sampler.frames_per_episode=1", "dtype=float32"]
    sample = calib.collect("model=auto", "dataset=libero_spatial", *quick, **where)[0]
    language = model_at(tiny(family)).language_model()
    table = {"embed_tokens.weight": 2 * language.stored("embed_tokens.weight")}
    rows = language.with_weights(table.get).with_table(sample)["inputs_embeds"]
    text, image = (sample["segments"] == kind for kind in (0, 1))
    assert np.array_equal(rows[text], 2 * sample["inputs_embeds"][text])
    assert np.array_equal(rows[image], sample["inputs_embeds"][image])
