"""Rounds each column, and each row, so that it makes up for the errors of those rounded before it.

This is the rule of GPTQ (Frantar et al., 2022) in the equivalent form of LDLQ (Chee et al., 2023),
which needs one Cholesky factor and no inverse. Using it on both sides follows YAQA (Tseng et al.,
2025). The factor's order is walked backwards, so that the strongest have the most to help them.
"""

from collections.abc import Callable, Sequence

import torch

from calib.nn.kernels import times_transposed
from calib.quantize.ggml.inputs import InputStatistics, gram_matrix
from calib.quantize.ggml.levels import reciprocal, snap

ROW_DAMPING = 0.08
_PANEL = 256
# Of those that are left, one in so many is rounded in each step. While many are left, little is
# lost by that, and a matrix takes some hundred steps whatever its size.
_COLUMNS_PER_STEP, _ROWS_PER_STEP = 20, 4
_FEWEST_ROWS = 8
_HELPING_ROWS = 2048


def uncompensated_energy(inputs: InputStatistics) -> torch.Tensor:
    """What a column's squared error costs once the later columns have made up for it."""
    order, lower = inputs.factor()
    return lower.diagonal().square()[order.argsort()]


def by_columns(
    weight: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None,
    group_size: int,
    levels: Sequence[int],
    inputs: InputStatistics,
) -> torch.Tensor:
    """Each weight's level, as int8 [rows, width]. Scales and offsets are [rows, groups]."""
    order, pulls = inputs.factor()[0], inputs.feedback(_COLUMNS_PER_STEP)
    groups, sizes = order // group_size, [pull.shape[1] for pull in pulls]
    errors = weight.T.contiguous()[order]  # They start as what is wanted.
    if offsets is not None:
        errors -= offsets.T.contiguous()[groups]
    targets, scales = errors.clone(), scales.T.contiguous()
    parts = (
        one.split(sizes) for one in (targets, errors, scales[groups], reciprocal(scales)[groups])
    )
    for pull, target, error, scale, per_scale in reversed(list(zip(pulls, *parts, strict=True))):
        error.addcmul_(snap(target.mul_(per_scale), levels), scale, value=-1)
        targets[: len(pull)].addmm_(pull, error)
    return targets.to(torch.int8)[order.argsort()].T


def by_rows(
    weight: torch.Tensor,
    gradients: torch.Tensor,
    round_rows: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
) -> None:
    """`gradients` [samples, rows] tell which errors of the rows cancel in the final answer.

    `round_rows(their numbers, values)` keeps its result, and returns it decoded.
    """
    # A row's errors grow with its size, so all is reckoned in rows of one size.
    sizes = row_sizes(weight)[:, None]
    weight, gradients = weight / sizes, gradients * sizes.T

    def errors_of(rows: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return targets - round_rows(rows, targets * sizes[rows]) / sizes[rows]

    ranked = gradients.square().sum(0).argsort(stable=True)
    others, helping = ranked[:-_HELPING_ROWS], ranked[-_HELPING_ROWS:]
    own, wanted = gradients[:, helping], weight[helping]
    statistics = InputStatistics(gram_matrix(own), ROW_DAMPING)
    if len(others):
        missed = times_transposed(gradients[:, others], errors_of(others, weight[others]).T)
        wanted += statistics.correction(gram_matrix(own, missed)).T
    order = statistics.factor()[0]
    wanted, targets = wanted[order], wanted[order]
    for pull in reversed(statistics.feedback(_ROWS_PER_STEP, _FEWEST_ROWS)):
        step = slice(len(pull), len(pull) + pull.shape[1])
        errors = wanted[step] - targets[step] + errors_of(helping[order[step]], targets[step])
        targets[: len(pull)] += times_transposed(pull, errors.T)


def row_sizes(weight: torch.Tensor) -> torch.Tensor:
    """Each row's root mean square, and never 0."""
    sizes = weight.square().mean(1).sqrt()
    return sizes.clamp(min=1e-3 * float(sizes.max()) or 1.0)


def by_blocks(
    weight: torch.Tensor,
    block_size: int,
    round_block: Callable[[int, torch.Tensor, torch.Tensor], torch.Tensor],
    inputs: InputStatistics,
) -> None:
    """For encoders that take a block of columns at once.

    `round_block(first column, values, importance)` keeps its result, and returns it decoded.
    """
    order, lower = inputs.factor(block_size)
    wanted = weight[:, order]
    carried = torch.zeros_like(wanted)
    for end in range(len(order), 0, -block_size):
        block = slice(max(0, end - block_size), end)
        corner = lower[block, block]
        push = torch.linalg.solve_triangular(corner, carried[:, block], upper=False, left=False)
        first, importance = int(order[block.start]), corner.square().sum(1)
        errors = wanted[:, block] - round_block(first, wanted[:, block] + push, importance)
        carried[:, : block.start] += times_transposed(errors, lower[block, : block.start].T)


def block_gains(
    weight: torch.Tensor, rounded: torch.Tensor, block_size: int, inputs: InputStatistics
) -> torch.Tensor:
    """[rows, blocks]: what to multiply each block by, now that the codes are known.

    Each in turn is the best one, given the others.
    """
    errors, gains, width = weight - rounded, [], max(_PANEL, block_size)
    for start in range(0, weight.shape[1], width):
        panel = slice(start, start + width)
        near = inputs.gram[panel, panel].clone()
        near.diagonal().add_(inputs.ridge)
        slope = times_transposed(errors, inputs.gram[panel]) + inputs.ridge * errors[:, panel]
        for first in range(0, len(near), block_size):
            block = slice(first, first + block_size)
            values = rounded[:, panel][:, block]
            effect = times_transposed(values, near[:, block])
            curvature = (effect[:, block] * values).sum(1, keepdim=True)
            change = (slope[:, block] * values).sum(1, keepdim=True) * reciprocal(curvature)
            slope -= change * effect
            errors[:, panel][:, block] -= change * values
            gains.append(1 + change)
    return torch.cat(gains, 1)
