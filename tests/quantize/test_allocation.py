"""Spending a budget, and telling what a matrix's errors will cost."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from calib.files.arrays import index_safetensors
from calib.nn.blocks import TYPES
from calib.quantize.ggml import InputStatistics, decode, gram_matrix, round_matrix
from calib.quantize.policy.allocation import ERRORS, cheapest, share_left, unit_costs
from calib.quantize.policy.sensitivity import Sensitivity, _Sketch

KINDS = ["N1", "N2", "N3", "Q4_0", "Q6_K", "Q8_0"]


def problem(seed, count):
    random = np.random.default_rng(seed)
    rows = {f"matrix{n}": int(random.integers(1, 5)) for n in range(count)}
    sizes = {name: {k: n * TYPES[k].row_bytes(256) for k in KINDS} for name, n in rows.items()}
    return sizes, {name: float(np.exp(3 * random.normal())) for name in sizes}


def spent(sizes, chosen):
    return sum(sizes[name][kind] for name, kind in chosen.items())


def cost(costs, chosen):
    return sum(costs[name] * ERRORS[kind] for name, kind in chosen.items())


@given(seed=st.integers(0, 2**32), share=st.floats(0, 1))
def test_a_budget_is_never_passed_and_nothing_useful_is_left_of_it(seed, share):
    sizes, costs = problem(seed, 9)
    least, most = (spent(sizes, dict.fromkeys(sizes, kind)) for kind in ("N1", "Q8_0"))
    budget = least + int(share * (most - least))
    chosen = cheapest(sizes, costs, budget)
    left = budget - spent(sizes, chosen)
    steps = (size - own[chosen[n]] for n, own in sizes.items() for size in own.values())
    assert left >= 0 and not any(0 < step <= left for step in steps)


@given(seed=st.integers(0, 2**32), price=st.floats(-12, -2))
def test_no_other_choice_of_as_few_bytes_costs_less(seed, price):
    """At the budgets that a price for each byte leads to, where nothing need be left over."""
    sizes, costs = problem(seed, 4)
    every = [dict(zip(sizes, kinds, strict=True)) for kinds in product(KINDS, repeat=4)]
    best = min(every, key=lambda one: cost(costs, one) + np.exp(price) * spent(sizes, one))
    chosen = cheapest(sizes, costs, spent(sizes, best))
    assert cost(costs, chosen) == pytest.approx(cost(costs, best))


@pytest.mark.parametrize("type", [kind for kind in ERRORS if kind and ERRORS[kind] < 0.1])
def test_each_finer_types_error_is_that_of_normal_weights(type):
    torch.manual_seed(0)
    weight = torch.randn(32, 512)
    rounded = decode(round_matrix(weight, type, importance=torch.ones(512)), type)
    assert float((rounded - weight).square().mean()) == pytest.approx(ERRORS[type], rel=0.25)


@pytest.mark.parametrize("rank", [4, 32, 128])
def test_what_compensation_leaves_on_new_inputs_is_foreseen(rank):
    torch.manual_seed(0)
    x = torch.randn(1024, rank) @ torch.randn(rank, 128) / rank**0.5 + torch.randn(1024, 128) / 10
    weight, (seen, unseen) = torch.randn(64, 128), x.split(512)
    plain, compensated = (
        (unseen @ (decode(round_matrix(weight, "Q8_0", **how), "Q8_0") - weight).T).square().sum()
        for how in ({}, {"inputs": InputStatistics(gram_matrix(seen), 0.01)})
    )
    assert share_left(seen, 0.01) == pytest.approx(float(compensated / plain), rel=0.4)


def test_a_cost_is_what_noise_as_large_as_the_weights_adds_to_the_answer(tmp_path):
    """Each row of input is a frame of its own, whose answer is `gradient @ weight @ x`."""
    torch.manual_seed(0)
    x, gradient = torch.randn(8, 32) * torch.arange(1, 9)[:, None], torch.randn(8, 1).repeat(1, 4)
    weight = torch.randn(4, 32) * torch.tensor([[0.1], [1], [2], [3]])
    found = {"matrix": weight, "table": torch.full((5, 4), 2.0), "gradients/matrix": gradient}
    found |= {f"effects/{name}": gradient.square().sum(1) for name in ("matrix", "table")}
    found |= {"energies/matrix": x.square().sum(1), "energies/table": torch.ones(8)}
    save_file(found, file := tmp_path / "found.safetensors")
    tensors = SimpleNamespace(stored=index_safetensors(file).get)
    matrices = SimpleNamespace(names=["matrix"], table="table", tensors=tensors)
    costs = unit_costs(matrices, Sensitivity([file]), (), 0.02)
    noise = torch.randn(20_000, 4, 32) * weight.square().mean(1, keepdim=True).sqrt()
    added = torch.einsum("fo,noi,fi->nf", gradient, noise, x).square().sum(1).mean()
    assert costs["matrix"] == pytest.approx(float(added), rel=0.03)
    assert costs["table"] == pytest.approx(4 * float(gradient.square().sum()))


def test_a_sketch_keeps_the_products_of_all_rows():
    torch.manual_seed(0)
    rows = 1 + torch.randn(5000, 3) * torch.tensor([1, 2, 3])
    sketch = _Sketch(2000, np.random.default_rng(0))
    for some in rows.split(700):
        sketch.add(some, torch.ones(len(some)))
    torch.testing.assert_close(
        gram_matrix(sketch.sums) / 5000, rows.T @ rows / 5000, rtol=0, atol=0.5
    )
