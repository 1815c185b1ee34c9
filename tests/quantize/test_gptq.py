"""GPTQ's reordered sums, against the algorithm as its paper gives it, in float64."""

import pytest
import torch

from calib.nn.layouts import LAYOUTS, read_levels, read_scales
from calib.quantize.gathering import gather
from calib.quantize.ggml import InputStatistics, algebra, decode, gptq, gram_matrix, round_matrix
from calib.quantize.ggml.rounding import choose_codes_again
from calib.quantize.shelf import Shelf
from tests.quantize.test_rounding import problem


@pytest.fixture(params=[1, 2**40], ids=["oneDNN", "torch"])
def either_product(request, monkeypatch):
    monkeypatch.setattr(algebra, "_WORTH_A_KERNEL", request.param)


def plain_gptq(weight, gram, damping, sizes, rounded):
    """Rounds groups of columns of these sizes, strongest first, and at once updates all the rest
    by the inverse of their Hessian. `rounded` takes a group's numbers and its values."""
    order = gram.diagonal().argsort(descending=True)
    damped = gram.double() + damping * gram.diagonal().double().mean() * torch.eye(len(gram))
    inverse, left, result = damped[order][:, order].inverse(), weight.double()[:, order], weight * 0
    for columns in order.split(sizes):
        n = len(columns)
        result[:, columns] = rounded(columns, left[:, :n]).float()
        pull = torch.linalg.solve(inverse[:n, :n], inverse[:n, n:])
        left = left[:, n:] - (left[:, :n] - result[:, columns]) @ pull
        inverse = inverse[n:, n:] - inverse[n:, :n] @ pull
    return result


def sizes_of(statistics, most):
    sizes = [step.own.stop - step.own.start for step in statistics.steps(most)]
    assert most / 2 < len(sizes) <= most
    return sizes


@pytest.mark.parametrize("steps", [320, 48, 5])
def test_the_codes_are_gptqs(steps, either_product, monkeypatch):
    monkeypatch.setattr(gptq, "_COLUMN_STEPS", steps)
    weight, seen, _ = problem(320, rows=4)
    inputs, layout = InputStatistics(gram_matrix(seen)), LAYOUTS["Q4_0"]
    plain = round_matrix(weight, "Q4_0")
    blocks = choose_codes_again(plain, weight, "Q4_0", inputs).view(-1, 18)
    scales = read_scales(plain.view(-1, 18), layout)[0]
    assert torch.equal(read_scales(blocks, layout)[0], scales)
    scales = scales.view(4, -1).repeat_interleave(32, 1)

    def rounded(columns, values):
        return (values / scales[:, columns]).round().clamp(-8, 7) * scales[:, columns]

    expected = plain_gptq(weight, inputs.hessian, 0.02, sizes_of(inputs, steps), rounded)
    assert torch.equal(read_levels(blocks, layout).view(4, -1) * scales, expected)


@pytest.mark.parametrize(("steps", "helping"), [(40, 40), (12, 40), (12, 25)])
def test_the_rows_are_rounded_as_gptq_rounds_columns(steps, helping, either_product, monkeypatch):
    monkeypatch.setattr(gptq, "_ROW_STEPS", steps)
    monkeypatch.setattr(gptq, "_HELPING_ROWS", helping)
    gradients, weight = problem(40)[1], torch.randn(40, 16) * torch.randn(40, 1).div(2).exp()
    found, taken = torch.zeros_like(weight), []

    def round_rows(numbers, values):
        taken.append(len(numbers))
        found[numbers] = values.mul(4).round() / 4
        return found[numbers]

    gptq.by_rows(weight, gradients, [40], round_rows)
    sizes = gptq.row_sizes(weight)
    gram = gram_matrix(gradients * sizes)
    helpers = gram.diagonal().topk(helping).values  # The ridge is a share of their mean alone.
    assert helping == 40 or taken[0] == 40 - helping

    def rounded(rows, values):
        return (values * sizes[rows]).mul(4).round() / 4 / sizes[rows]

    others = gram.diagonal().argsort()[: 40 - helping]
    gram[others, others] += gram.max()  # They go first, and so their own energy does not count.
    damping = gptq.ROW_DAMPING * helpers.mean() / gram.diagonal().mean()
    expected = plain_gptq(weight.T / sizes, gram, damping, taken, rounded) * sizes
    assert torch.equal(found, expected.T.mul(4).round() / 4)


@pytest.mark.parametrize("type", ["Q4_0", "N2", "Q4_K", "W8A8"])
def test_a_stack_gets_the_codes_that_its_matrices_get_alone(type, monkeypatch):
    monkeypatch.setattr(gptq, "_HELPING_ROWS", 10)
    weight, seen, _ = problem(256, rows=24)
    gradients, inputs, sections = seen[:, :24], InputStatistics(gram_matrix(seen)), [16, 3, 5]
    stack = round_matrix(weight, type, inputs=inputs, gradients=gradients, sections=sections)
    alone = [
        round_matrix(rows, type, inputs=inputs, gradients=own)
        for rows, own in zip(weight.split(sections), gradients.split(sections, 1), strict=True)
    ]
    torch.testing.assert_close(decode(stack, type), decode(torch.cat(alone), type))


@pytest.mark.parametrize("block", [32, 256])
def test_the_gains_are_those_of_one_block_after_another(block):
    weight, seen, _ = problem(600, rows=4)
    inputs, rounded = InputStatistics(gram_matrix(seen)), weight.mul(30).round() / 30
    damped = inputs.hessian.double() + inputs.ridge * torch.eye(600)
    errors, gains = (weight - rounded).double(), []
    for start in range(0, 600, block):
        values = torch.zeros_like(errors)
        values[:, start : start + block] = rounded[:, start : start + block]
        slope, curvature = (
            (one @ damped * values).sum(1, keepdim=True) for one in (errors, values)
        )
        errors -= slope / curvature * values
        gains.append(1 + slope / curvature)
    found = gptq.block_gains(weight, rounded, block, inputs)
    torch.testing.assert_close(found, torch.cat(gains, 1).float())


def test_algebra_by_halves_is_lapacks(either_product):
    torch.manual_seed(0)
    x, sides = torch.randn(1500, 700) / 1500**0.5, torch.randn(700, 400)
    gram = gram_matrix(x)
    torch.testing.assert_close(gram, x.T @ x)
    lower = gram.tril() + torch.full_like(gram, torch.nan).triu(1)
    assert algebra.cholesky(lower)
    torch.testing.assert_close(lower, torch.linalg.cholesky(gram))
    for upper, triangle in enumerate((lower, lower.T)):
        expected = torch.linalg.solve_triangular(triangle, sides, upper=bool(upper))
        for own in (sides.clone(), sides.T.contiguous().T):
            torch.testing.assert_close(algebra.solve(triangle, own, upper=bool(upper)), expected)


@pytest.mark.parametrize("width", [12, 100])
def test_each_stack_is_corrected_by_least_squares(width):
    weight, original, _ = problem(width)
    x = 0.9 * original + torch.randn_like(original) / 4
    stacks = [{"q": weight[:6], "k": weight[6:9]}, {"v": weight[9:]}]
    batches = zip(x.split(200), (original - x).split(200), strict=True)
    found = list(gather(["hessian", "shortfall"], stacks, batches, 0.02, None))
    assert [statistics.sections for _, statistics in found] == [[6, 3], [7]]
    for stack, statistics in found:
        shortfall = x.T @ (original - x) @ stack.T
        damped = x.T @ x + statistics.inputs.ridge * torch.eye(width)
        torch.testing.assert_close(statistics.shortfall, shortfall, atol=1e-2, rtol=1e-4)
        torch.testing.assert_close(statistics.correction, torch.linalg.solve(damped, shortfall).T)


@pytest.mark.parametrize("massive", [0, 1000])
@pytest.mark.parametrize("rows", [16, 400])
def test_rough_products_spare_the_hessian_and_add_little_error(rows, massive, either_product):
    """A language model's first token has a few channels that are far larger than all the rest."""
    weight, original, _ = problem(600, rows)
    original[::30, ::150] += massive * torch.randn(4)
    x = 0.95 * original + torch.randn_like(original) / 10
    given = ["hessian", "shortfall"], [{"w": weight}], [(x, original - x)], 0.02, None
    exact, rough = (next(gather(*given, roughly))[1] for roughly in (False, True))
    assert torch.equal(rough.inputs.factor()[1], exact.inputs.factor()[1])

    def loss(statistics):
        packed = round_matrix(weight + statistics.correction, "Q4_0", inputs=statistics.inputs)
        rounded = decode(packed, "Q4_0", 600)
        return float((x @ rounded.T - original @ weight.T).square().sum())

    assert (rough.correction - exact.correction).abs().max() < 0.01 * weight.std()
    assert loss(rough) == pytest.approx(loss(exact), rel=0.02)


def test_a_shelf_gives_copies_from_memory_and_from_disk(tmp_path, monkeypatch):
    monkeypatch.setattr("calib.quantize.shelf.IN_MEMORY", 100)
    shelf = Shelf(tmp_path / "kept")
    tensors = [torch.randn(4, 5), torch.randn(4, 5).T, torch.randn(2, 3, 4).bfloat16()]
    for key, tensor in enumerate(tensors):
        shelf.put(key, tensor)
        shelf.get(key).zero_()
    assert all(torch.equal(shelf.get(key), tensor) for key, tensor in enumerate(tensors))
    assert len(list(tmp_path.iterdir())) == 2
    shelf.clear()
    assert 0 not in shelf and 1 not in shelf and not list(tmp_path.iterdir())
