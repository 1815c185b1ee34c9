"""OpenVLA-OFT with FiLM and with a diffusion head, against upstream."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image

import calib
from calib.base.runtime import Runtime
from calib.contracts.observation import Observation
from calib.contracts.sample import Inputs
from calib.plugins.models.openvla import pictures
from calib.policy.weights import load
from tests.conformance.reference import MODELS, OPENVLA, assert_close, read, writable_copy
from tests.support.observations import embeddings, outputs
from tests.support.targets import model_at

CASES = MODELS / "oft_variants"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    make = runpy.run_path(OPENVLA.parent / "make_checkpoint.py")["make_checkpoint"]
    root = tmp_path_factory.mktemp("variants")
    for name in ("film", "diffusion"):
        make(
            CASES / f"manifest_{name}", writable_copy(OPENVLA / "manifest/checkpoint", root / name)
        )
    return root


def picture(case, file):
    return np.asarray(Image.open(CASES / case / file).convert("RGB"))


@torch.no_grad()
def rows_of(policy, seen, noise=None, **sample):
    inputs = policy.processor.inputs(seen, noise)
    inputs.sample.update(sample)
    return inputs.sample, embeddings(policy, [inputs])[0]


def test_film(built):
    case, golden = read(CASES / "film/input.json"), np.load(CASES / "film/golden.npz")
    policy = calib.load_policy(built / "film")
    images = {camera: picture("film", file) for camera, file in case["images"].items()}
    seen = Observation(images, np.array(case["state"]["state"]), case["task"])
    assert_close(rows_of(policy, seen)[1], golden["inputs_embeds"], 1e-4)
    assert_close(policy.act_on([seen])[0], golden["actions"], 1e-4)


@pytest.mark.parametrize(("steps", "suffix"), [(None, ""), (7, "_7")])
def test_diffusion(steps, suffix, built):
    case, golden = read(CASES / "diffusion/input.json"), np.load(CASES / "diffusion/golden.npz")
    policy = calib.load_policy(built / "diffusion", center_crop=False, diffusion_steps=steps)
    images = {c: picture("diffusion", f"prepared_{n}.png") for n, c in enumerate(policy.cameras)}
    seen = Observation(images, golden["state"], case["task"])
    noise = np.load(CASES / "diffusion/noise.npy")
    assert_close(policy.act_on([seen], [noise])[0], golden[f"actions{suffix}"], 1e-4)
    if steps is None:
        assert_close(rows_of(policy, seen, noise)[1], golden["inputs_embeds"], 1e-4)
        actions = np.float32(case["train_actions_normalized"])
        sample, rows = rows_of(policy, seen, noise, actions=actions, diffusion_time=case["t"])
        network = load(model_at(built / "diffusion").network("calibrate"), Runtime())
        (seen_noise,) = outputs(network, [Inputs(sample | {"inputs_embeds": rows})])
        assert_close(seen_noise, golden["train_noise"], 1e-4)


def test_diffusion_from_the_simulators_own_pictures(built):
    case, golden = read(CASES / "diffusion/input.json"), np.load(CASES / "diffusion/golden.npz")
    turned = [picture("diffusion", file)[::-1, ::-1] for file in case["images"].values()]
    resized = pictures.resize(pictures.through_jpeg(turned[0]))
    assert_close(resized.astype(int), picture("diffusion", "resized_0.png"), 1)
    policy, noise = calib.load_policy(built / "diffusion"), np.load(CASES / "diffusion/noise.npy")
    images = dict(zip(policy.cameras, turned, strict=True))
    assert_close(policy.act(images, golden["state"], case["task"], noise), golden["actions"], 1e-3)
