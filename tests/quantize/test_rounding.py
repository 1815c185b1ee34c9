"""Rounding a matrix, against the gguf package and the real libggml."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from calib import CalibError
from calib.nn.blocks import GGML_TYPES, TYPES
from calib.nn.layouts import LAYOUTS
from calib.quantize.ggml import InputStatistics, decode, gram_matrix, library, round_matrix


@pytest.fixture
def libggml(llama_cpp, monkeypatch):
    found = sorted((llama_cpp.parent / "lib").glob("libggml-base.*"))
    if not found:
        pytest.skip("this llama.cpp has no shared libggml")
    monkeypatch.setenv(library.VARIABLE, str(found[0]))


def problem(width, rows=16):
    """A matrix, and correlated inputs of uneven energy: some to calibrate on, some held out."""
    torch.manual_seed(0)
    x = torch.randn(1200, 20) @ torch.randn(20, width) + torch.randn(1200, width)
    return torch.randn(rows, width) / 20, *(x * torch.randn(width).div(2).exp()).split(900)


@pytest.mark.parametrize("type", ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "F32", "F16", "BF16"])
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32), power=st.integers(-20, 10), has_ties=st.booleans())
def test_plain_rounding_gives_ggmls_bytes(type, seed, power, has_ties):
    values = np.random.default_rng(seed).normal(size=(5, 96)).astype(np.float32)
    values = ((values * 4).round() + 0 if has_ties else values) * np.float32(2.0**power)
    values[0, :32], values[1, :32] = 0, values[1, 0]
    theirs = gguf.quantize(values, gguf.GGMLQuantizationType[type]).view(np.uint8)
    assert np.array_equal(round_matrix(torch.from_numpy(values), type), theirs)


@pytest.mark.parametrize("type", [name for name in LAYOUTS if name in GGML_TYPES])
@pytest.mark.parametrize("unevenness", [0, 1, 3])
def test_the_search_for_scales_beats_ggmls(type, unevenness, libggml):
    torch.manual_seed(0)
    weight = torch.randn(32, 512) * torch.randn(32, 512).div(3).exp() / 50
    importance = (unevenness * torch.randn(512)).exp()
    ours, theirs = (
        ((decode(packed, type) - weight).square() * importance).sum()
        for packed in (
            round_matrix(weight, type, importance=importance),
            library.encode(weight, type, importance),
        )
    )
    assert ours < theirs


@pytest.mark.parametrize("type", LAYOUTS)
@settings(max_examples=8)
@given(seed=st.integers(0, 2**32), width=st.integers(1, 300), power=st.integers(-8, 8))
def test_any_width_and_any_odd_row_is_rounded_closely(type, seed, width, power):
    torch.manual_seed(seed)
    weight, importance = torch.randn(5, width) * 2.0**power, torch.rand(width) + 0.5
    weight[0], weight[1], weight[2], weight[3] = 0, 2.0**power, -(2.0**power), weight[3].abs()
    packed = round_matrix(weight, type, importance=importance)
    assert packed.shape == (5, TYPES[type].row_bytes(width))
    errors = (decode(packed, type, width) - weight).square().mean(1).sqrt()
    assert (errors <= 2 * weight.abs().amax(1) / len(LAYOUTS[type].levels)).all()


@pytest.mark.parametrize("type", [*LAYOUTS, "IQ3_S", "IQ3_XXS"])
def test_compensation_wins_on_held_out_inputs(type, request):
    if type not in LAYOUTS:
        request.getfixturevalue("libggml")
    weight, seen, unseen = problem(600)
    gram = gram_matrix(seen)
    weighted, compensated = (
        (unseen @ (decode(round_matrix(weight, type, **how), type, 600) - weight).T).norm()
        for how in ({"importance": gram.diagonal()}, {"inputs": InputStatistics(gram)})
    )
    assert compensated < 0.8 * weighted


def test_rounding_many_columns_at_once_costs_little(monkeypatch):
    weight, seen, unseen = problem(600, rows=64)

    def error():
        packed = round_matrix(weight, "Q4_0", inputs=InputStatistics(gram_matrix(seen)))
        return (unseen @ (decode(packed, "Q4_0", 600) - weight).T).norm()

    in_steps = error()
    monkeypatch.setattr("calib.quantize.ggml.gptq._COLUMN_STEPS", 600)
    assert in_steps < 1.02 * error()


@pytest.mark.parametrize(("type", "helping"), [("Q4_0", 2048), ("N2", 2048), ("Q3_K", 60)])
def test_rows_make_up_for_each_other_where_the_answer_reads_few_directions(
    type, helping, monkeypatch
):
    monkeypatch.setattr("calib.quantize.ggml.gptq._HELPING_ROWS", helping)
    weight, seen, unseen = problem(256, rows=96)
    weight *= torch.randn(96, 1).div(2).exp()
    gradients = torch.randn(600, 6) @ torch.randn(6, 96) + torch.randn(600, 96) / 10
    inputs, (known, new) = InputStatistics(gram_matrix(seen)), gradients.split(300)
    one_way, both_ways = (
        (new @ (decode(round_matrix(weight, type, inputs=inputs, **how), type) - weight) @ unseen.T)
        for how in ({}, {"gradients": known})
    )
    assert both_ways.norm() < 0.5 * one_way.norm()


@pytest.mark.parametrize("type", ["Q4_0", "Q2_K"])
def test_fitting_the_factors_again_lowers_the_error(type, monkeypatch):
    weight, seen, _ = problem(600)
    inputs = InputStatistics(gram_matrix(seen))
    fitted = round_matrix(weight, type, inputs=inputs)
    monkeypatch.setattr("calib.quantize.ggml.rounding._fit_factors_again", lambda *_: None)
    damped = torch.cat([seen, inputs.ridge**0.5 * torch.eye(600)])
    after, before = (
        (damped @ (decode(packed, type, 600) - weight).T).norm(dim=0)
        for packed in (fitted, round_matrix(weight, type, inputs=inputs))
    )
    assert (after < before).all()


def test_aiming_at_the_originals_outputs_solves_its_least_squares():
    weight, original, _ = problem(300)
    x = 0.9 * original + torch.randn_like(original) / 4
    inputs = InputStatistics(gram_matrix(x), 0.02)
    corrected = weight + inputs.correction(gram_matrix(x, (original - x) @ weight.T))
    ridge = (0.02 * inputs.hessian.diagonal().mean()).sqrt() * torch.eye(300)
    sides = torch.cat([x, ridge]), torch.cat([original, ridge]) @ weight.T
    best = torch.linalg.lstsq(*(side.double() for side in sides)).solution.T
    torch.testing.assert_close(corrected, best.float(), atol=2e-5, rtol=0)
    aimed, unaimed = (
        (x @ decode(round_matrix(one, "Q4_0", inputs=inputs), "Q4_0", 300).T - original @ weight.T)
        for one in (corrected, weight)
    )
    assert aimed.norm() < 0.7 * unaimed.norm()


@pytest.mark.parametrize("type", ["Q4_0", "Q2_K"])
def test_the_bytes_do_not_depend_on_the_thread_count(type):
    weight, seen, _ = problem(700, rows=333)
    gram, shortfall = gram_matrix(seen), gram_matrix(seen, seen[:, :333])
    gradients, before, results = seen[:, -333:], torch.get_num_threads(), []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            inputs = InputStatistics(gram, 0.02)
            aimed = weight + inputs.correction(shortfall)
            results.append(round_matrix(aimed, type, inputs=inputs, gradients=gradients))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(*results)


@pytest.mark.parametrize("type", ["Q4_0", "Q4_K", "IQ1_S", "IQ2_XXS"])
def test_dead_inputs_and_empty_blocks_are_harmless(type, libggml):
    weight = torch.cat([torch.zeros(1, 256), torch.randn(1, 256)])
    packed = round_matrix(weight, type, inputs=InputStatistics(torch.zeros(256, 256)))
    nearest = round_matrix(weight, type, importance=torch.ones(256))
    assert (decode(packed, type) - weight).norm() <= (decode(nearest, type) - weight).norm()
    assert not decode(packed, type)[0].any()


def test_rows_that_nothing_reads_are_rounded_closely_all_the_same():
    weight, seen, _ = problem(64)
    weight[0], inputs = 0, InputStatistics(gram_matrix(seen))
    unread = decode(
        round_matrix(weight, "Q8_0", inputs=inputs, gradients=torch.zeros(9, 16)), "Q8_0"
    )
    torch.testing.assert_close(unread, weight, atol=0.005, rtol=0)


def test_what_cannot_be_rounded_is_refused(monkeypatch):
    ones = torch.ones(2, 256)
    monkeypatch.delenv(library.VARIABLE, raising=False)
    monkeypatch.setattr(library, "find_spec", lambda name: None)
    for weight, type, message in [
        (ones * torch.nan, "Q4_0", "NaN"),
        *(
            (ones.index_fill(1, torch.tensor(70), odd), kind, "NaN or infinity")
            for odd in (torch.nan, -torch.inf)
            for kind in ("Q4_0", "Q5_1", "Q8_0", "Q4_K")
        ),
        (ones * 1e6, "Q4_0", "too large for Q4_0"),
        (ones * 1e6, "F16", "too large for F16"),
        (ones, "q4_k", "Did you mean 'Q4_K'"),
        (ones, "IQ2_XS", r"needs ggml's own encoder.*install xllamacpp.*CALIB_LIBGGML"),
    ]:
        with pytest.raises(CalibError, match=message):
            round_matrix(weight, type)
    with pytest.raises(CalibError, match="damping=1e-12 is too small"):
        round_matrix(ones, "Q4_0", inputs=InputStatistics(gram_matrix(ones), 1e-12))
    monkeypatch.setenv(library.VARIABLE, "nowhere.so")
    with pytest.raises(CalibError, match="not a usable libggml"):
        round_matrix(ones, "IQ2_XS")
