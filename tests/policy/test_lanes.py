"""Images that are embedded side by side, each on its share of the cores."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import calib
from calib.base.runtime import Runtime
from calib.nn.kernels import in_lanes
from calib.policy.recognition import open_model
from tests.support.observations import embeddings, observe


@pytest.fixture(autouse=True)
def four_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {0, 1, 2, 3}, raising=False)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


def threads_here_and_in_a_new_thread():
    with ThreadPoolExecutor(1) as pool:
        return torch.get_num_threads(), pool.submit(torch.get_num_threads).result()


@pytest.mark.parametrize(
    ("items", "threads", "lanes"),
    [(2, 2, 2), (2, 4, 2), (6, 4, 2), (3, 2, 1), (2, 1, 1), pytest.param(2, 6, 1, id="pinned")],
)
def test_lanes_run_at_once_on_equal_shares_and_keep_the_order(items, threads, lanes):
    together, shares = threading.Barrier(lanes, timeout=60), []

    def add(a, b):
        together.wait()
        shares.append((len(a), *threads_here_and_in_a_new_thread(), torch.is_grad_enabled()))
        return a + b

    torch.set_num_threads(threads)
    numbers = torch.arange(items)
    assert torch.equal(in_lanes(add, numbers, 10 * numbers), 11 * numbers)
    assert shares == [(items // lanes, threads // lanes, threads, False)] * lanes
    assert threads_here_and_in_a_new_thread() == (threads, threads)


def test_a_lanes_error_is_the_callers():
    torch.set_num_threads(2)
    with pytest.raises(torch.linalg.LinAlgError):
        in_lanes(torch.linalg.inv, torch.stack([torch.eye(2), torch.zeros(2, 2)]))
    assert threads_here_and_in_a_new_thread() == (2, 2)


def test_a_sets_samples_take_lanes_and_keep_their_own_pictures_and_task(tiny, monkeypatch):
    checkpoint = tiny("openvla_oft_film")
    policy = calib.load_policy(checkpoint, device="cpu", dtype="float32")
    seen = [observe(policy, seed, task=task) for seed, task in enumerate(("push", "go on"))]
    batch = [policy.processor.inputs(observation) for observation in seen]
    embed = open_model({"plugin": "auto", "checkpoint": str(checkpoint)}).embedder(Runtime())
    network, sizes = type(policy.network), []
    embed_images = network.embed_images

    def watched(self, pictures, tasks):
        sizes.append((self.use, len(pictures)))
        return embed_images(self, pictures, tasks)

    monkeypatch.setattr(network, "embed_images", watched)
    torch.set_num_threads(2)
    with torch.inference_mode():
        for ours, plain in zip(embed(batch), embeddings(policy, batch), strict=True):
            np.testing.assert_allclose(ours["inputs_embeds"], plain, atol=1e-5)
    assert sizes == [("embed", 2)] * 2 + [("act", 4)]


def test_smolvlms_lanes_keep_their_own_pictures(tiny_smolvlm):
    policy = calib.load_policy(tiny_smolvlm, device="cpu", dtype="float32")
    batch = [policy.processor.inputs(observe(policy, seed)) for seed in range(2)]
    embed = open_model({"plugin": "auto", "checkpoint": str(tiny_smolvlm)}).embedder(Runtime())
    torch.set_num_threads(2)
    with torch.inference_mode():
        for ours, plain in zip(embed(batch), embeddings(policy, batch), strict=True):
            np.testing.assert_allclose(ours["inputs_embeds"], plain, atol=1e-5)
