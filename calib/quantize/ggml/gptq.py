"""Rounds each column, and each row, so that it makes up for the errors of those rounded before it.

This is GPTQ (Frantar et al., 2022) in the equivalent form of LDLQ (Chee et al., 2023), which needs
one Cholesky factor and no inverse. With the Hessian H = L Lᵀ, columns are rounded from the last to
the first, and column j aims at W_j + Σ_{k>j} (W_k - Q_k) L_kj / L_jj. Applying the same rule to the
rows, with the gradients' Hessian, follows YAQA (Tseng et al., 2025).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.kernels import times_transposed
from calib.nn.pieces import block_panel_size
from calib.quantize.ggml.algebra import add_product, gram_matrix, joined, product
from calib.quantize.ggml.hessian import InputStatistics
from calib.quantize.ggml.scales import reciprocal, snap

ROW_DAMPING = 0.08
# Each step waits for the one before it, and each step of rows takes all the steps of columns. So
# a matrix of any size gets this few. They leave a few percent more squared error than one by one.
_COLUMN_STEPS, _ROW_STEPS = 48, 12
_HELPING_ROWS = 2048  # Only the rows with the largest gradients make up for the others' errors.


def by_columns(
    weight: Tensor,
    scales: Tensor,
    offsets: Tensor | None,
    group_size: int,
    levels: Sequence[int],
    inputs: InputStatistics,
) -> Tensor:
    """Each weight's level, as int8 [rows, width]. Scales and offsets are [rows, groups]."""
    order = inputs.factor()[0]
    groups, scales = order // group_size, scales.T.contiguous()
    errors = weight.T.contiguous().index_select(0, order)  # The rounded values go step by step.
    if offsets is not None:
        errors -= offsets.T.contiguous().index_select(0, groups)
    targets = errors.clone()
    scales, per_scale = (one.index_select(0, groups) for one in (scales, reciprocal(scales)))
    for step in inputs.steps(_COLUMN_STEPS):
        own = step.own
        chosen = snap(targets[own].mul_(per_scale[own]), levels)
        errors[own].addcmul_(chosen, scales[own], value=-1)
        add_product(targets[step.coming], step.pull, errors[step.done], roughly=inputs.roughly)
    return targets.to(torch.int8).index_select(0, inputs.places).T


def by_rows(
    weight: Tensor,
    gradients: Tensor,
    sections: Sequence[int],
    round_rows: Callable[[Tensor, Tensor], Tensor],
    roughly: bool = False,
) -> None:
    """GPTQ between rows. `gradients` [samples, rows] tell which errors cancel in the answer.

    The rows lie in `sections` of these sizes. Each makes up for its own errors, and all take their
    steps together. `round_rows(their numbers, values)` keeps its result, and returns it decoded.
    """
    numbers = torch.arange(len(weight), device=weight.device).split(list(sections))
    parts = weight.split(list(sections)), gradients.split(list(sections), 1)
    walks = map(partial(_walk, roughly=roughly), numbers, *parts)
    for asked in zip_longest(*walks):
        rows, values = zip(*filter(None, asked), strict=True)
        rounded = round_rows(joined(rows), joined(values))
        for own, result in zip(values, rounded.split(list(map(len, rows))), strict=True):
            own.copy_(result)


def _walk(
    numbers: Tensor, weight: Tensor, gradients: Tensor, roughly: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """Gives some rows' numbers and values at a time. The caller rounds the values in place."""
    # A row's errors grow with its size, so the Hessian is that of rows of the same size.
    sizes = row_sizes(weight)
    ranked = (gradients.square().sum(0) * sizes.square()).argsort(stable=True)
    others, helping = ranked[:-_HELPING_ROWS], ranked[-_HELPING_ROWS:]
    own = gradients.index_select(1, helping) * sizes[helping]
    statistics = InputStatistics(gram_matrix(own), ROW_DAMPING, roughly)
    order = statistics.factor()[0]
    helping = helping[order]
    wanted, sizes = weight.index_select(0, helping), sizes[helping, None]
    if len(others):
        yield numbers[others], (rounded := weight.index_select(0, others))
        errors = rounded.neg_().add_(weight.index_select(0, others))
        missed = product(gradients.index_select(1, others), errors, roughly)
        wanted.addcmul_(statistics.correction(gram_matrix(own, missed)).T[order], sizes)
    targets, numbers = wanted.clone(), numbers[helping]
    for step in statistics.steps(_ROW_STEPS):
        yield numbers[step.own], targets[step.own]
        wanted[step.own].sub_(targets[step.own])  # These rows now hold their errors.
        pull = step.pull * sizes[step.coming] / sizes[step.done].T
        add_product(targets[step.coming], pull, wanted[step.done], roughly=roughly)


def row_sizes(weight: Tensor) -> Tensor:
    """Each row's root mean square, and never 0."""
    sizes = weight.square().mean(1).sqrt()
    return sizes.clamp(min=1e-3 * float(sizes.max()) or 1.0)


def by_blocks(
    weight: Tensor,
    block_size: int,
    round_block: Callable[[int, Tensor, Tensor], Tensor],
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
    weight: Tensor, rounded: Tensor, block_size: int, inputs: InputStatistics
) -> Tensor:
    """What to multiply each block's scale by, now that the codes are known, as [rows, blocks].

    This is one sweep of coordinate descent on tr((W - Q) H (W - Q)ᵀ), with the damped Hessian H.
    Over the blocks of a panel, the sweep is a triangular system for each row.
    """
    errors, changes, (rows, width) = weight - rounded, [], weight.shape
    size = block_panel_size(rows, block_size, weight.device)
    for start in range(0, width, size):
        panel = slice(start, start + size)
        near, values = inputs.hessian[panel, panel].clone(), rounded[:, panel]
        near.diagonal().add_(inputs.ridge)
        slope = times_transposed(errors, inputs.hessian[panel])
        slope.add_(errors[:, panel], alpha=inputs.ridge).mul_(values)
        if missing := -len(near) % block_size:
            near = functional.pad(near, (0, missing, 0, missing))
            values, slope = (functional.pad(one, (0, missing)) for one in (values, slope))
        blocks = values.unflatten(1, (-1, block_size))
        # [block, row, column]: the slope that a block's values cause.
        effects = blocks.transpose(0, 1) @ near.unflatten(0, (-1, block_size))
        coupling = effects.mul_(values).unflatten(2, (-1, block_size)).sum(3).permute(1, 2, 0)
        per_curvature = reciprocal(coupling.diagonal(0, 1, 2))[..., None]
        change = slope.view(blocks.shape).sum(2, keepdim=True).mul_(per_curvature)
        if len(near) > block_size:
            change = torch.linalg.solve_triangular(
                coupling * per_curvature, change, upper=False, unitriangular=True
            )
        if panel.stop < width:
            errors[:, panel].view(blocks.shape).addcmul_(blocks, change, value=-1)
        changes.append(change)
    return torch.cat(changes, 1)[..., 0] + 1
