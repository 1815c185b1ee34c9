"""Rounds each column so that it makes up for the errors of those rounded before it.

This is the rule of GPTQ (Frantar et al., 2022) in the equivalent form of LDLQ (Chee et al., 2023),
which needs one Cholesky factor and no inverse. The factor's order is walked backwards, so that the
strongest inputs have the most columns left to help them.
"""

from collections.abc import Callable, Sequence

import torch

from calib.nn.kernels import times_transposed
from calib.quantize.ggml.inputs import InputStatistics
from calib.quantize.ggml.levels import reciprocal, snap

_PANEL = 128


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
    order, lower = inputs.factor()
    groups, scales = order // group_size, scales.T.contiguous()
    wanted = weight.T.contiguous()[order]
    if offsets is not None:
        wanted -= offsets.T.contiguous()[groups]
    chosen = torch.empty_like(wanted, dtype=torch.int8)
    carried, pivots = torch.zeros_like(wanted), lower.diagonal()[:, None]
    for end in range(len(wanted), 0, -_PANEL):
        panel = slice(max(0, end - _PANEL), end)
        # Targets become levels, and errors start as what is wanted.
        targets, errors = wanted[panel] + carried[panel] / pivots[panel], wanted[panel]
        scale, feedback = (
            scales[groups[panel]],
            (lower[panel, panel].T / pivots[panel]).contiguous(),
        )
        columns = zip(targets, errors, scale, reciprocal(scale), feedback, strict=True)
        for done, (target, error, step, per_step, pull) in reversed(list(enumerate(columns, 1))):
            target.addmv_(errors[done:].T, pull[done:])
            error.addcmul_(snap(target.mul_(per_step), levels), step, value=-1)
        chosen[panel] = targets
        carried[: panel.start] += times_transposed(lower[panel, : panel.start].T, errors.T)
    return chosen[order.argsort()].T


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
    errors, gains, width = weight - rounded, [], max(2 * _PANEL, block_size)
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
