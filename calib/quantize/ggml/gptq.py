"""Rounds each column, and each row, so that it makes up for the errors of those rounded before it.

This is GPTQ (Frantar et al., 2022) in the equivalent form of LDLQ (Chee et al., 2023), which needs
one Cholesky factor and no inverse. With the Hessian H = L Lᵀ, columns are rounded from the last to
the first, and column j aims at W_j + Σ_{k>j} (W_k - Q_k) L_kj / L_jj. The strongest inputs come
last in L, so that the most columns are left to make up for them. Applying the same rule to the
rows, with the gradients' Hessian, follows YAQA (Tseng et al., 2025).
"""

from collections.abc import Callable, Sequence

import torch

from calib.nn.kernels import times_transposed
from calib.quantize.ggml.hessian import InputStatistics, gram_matrix
from calib.quantize.ggml.levels import reciprocal, snap

ROW_DAMPING = 0.08
_PANEL = 256
# Each step rounds 1/20 of the remaining columns at once, or 1/4 of the remaining rows. That loses
# little while many remain, and a matrix of any size takes a few hundred steps at most.
_COLUMNS_PER_STEP, _ROWS_PER_STEP = 20, 4
_FEWEST_ROWS = 8
_HELPING_ROWS = 2048  # Only the rows with the largest gradients make up for the others' errors.


def uncompensated_energy(inputs: InputStatistics) -> torch.Tensor:
    """L_jj² for each column j: the cost of its squared error once others have made up for it."""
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
    errors = weight.T.contiguous()[order]  # The rounded values are subtracted step by step.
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
    """GPTQ between rows. `gradients` [samples, rows] tell which errors cancel in the answer.

    `round_rows(their numbers, values)` keeps its result, and returns it decoded.
    """
    # A row's errors grow with its size, so every row is first scaled to the same size.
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
    """GPTQ between blocks of columns, for encoders that take a whole block at once.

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
    """What to multiply each block's scale by, now that the codes are known, as [rows, blocks].

    This is one sweep of coordinate descent on tr((W - Q) H (W - Q)ᵀ), with the damped Hessian H.
    """
    errors, gains, width = weight - rounded, [], max(_PANEL, block_size)
    for start in range(0, weight.shape[1], width):
        panel = slice(start, start + width)
        near = inputs.hessian[panel, panel].clone()
        near.diagonal().add_(inputs.ridge)
        slope = times_transposed(errors, inputs.hessian[panel]) + inputs.ridge * errors[:, panel]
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
