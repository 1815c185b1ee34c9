"""Rounds each column, and each row, so that it makes up for the errors of those rounded before it.

This is GPTQ (Frantar et al., 2022) in the equivalent form of LDLQ (Chee et al., 2023), which needs
one Cholesky factor and no inverse. With the Hessian H = L Lᵀ, columns are rounded from the last to
the first, and column j aims at W_j + Σ_{k>j} (W_k - Q_k) L_kj / L_jj. The strongest inputs come
last in L, so that the most columns are left to make up for them. Applying the same rule to the
rows, with the gradients' Hessian, follows YAQA (Tseng et al., 2025).
"""

from collections.abc import Callable, Sequence

import torch

from calib.base.errors import CalibError
from calib.base.runtime import using_threads
from calib.nn.kernels import times_transposed
from calib.nn.pieces import CPU_PANEL, panel_size
from calib.quantize.ggml.scales import reciprocal, snap

WIDEST = 20_000
"""The most inputs for GPTQ. A wider matrix's Hessian would take more memory than its block."""
ROW_DAMPING = 0.08
# Each step rounds 1/20 of the remaining columns at once, or 1/4 of the remaining rows. That loses
# little while many remain, and a matrix of any size takes a few hundred steps at most.
_COLUMNS_PER_STEP, _ROWS_PER_STEP = 20, 4
_FEWEST_ROWS = 8
_HELPING_ROWS = 2048  # Only the rows with the largest gradients make up for the others' errors.


def gram_matrix(
    inputs: torch.Tensor, other: torch.Tensor | None = None, added_to: torch.Tensor | None = None
) -> torch.Tensor:
    """XᵀX for inputs X of [tokens, width], or XᵀD if `other` is D. To sum XᵀX over batches in
    place, give the sum so far as `added_to`."""
    columns = inputs.T.float().contiguous()
    if other is not None:
        return times_transposed(columns, other.T.float())
    gram = columns.new_zeros(len(columns), len(columns)) if added_to is None else added_to
    size = panel_size(len(columns), columns.device)
    for start in range(0, len(columns), size):  # It is symmetric, so half is copied.
        panel, rest = slice(start, start + size), slice(start + size, None)
        gram[start:, panel] += times_transposed(columns[start:], columns[panel])
        gram[panel, rest] = gram[rest, panel].T
    return gram


class InputStatistics:
    """Makes rounding minimise |X Qᵀ - X Wᵀ|² + λ |Q - W|², over the rounded matrix Q.

    `gram` is the Hessian XᵀX. λ, the `ridge`, is `damping` times the mean of its diagonal.
    """

    def __init__(self, gram: torch.Tensor, damping: float = 0.02) -> None:
        if not gram.sum(0).isfinite().all():
            raise CalibError("Its inputs overflow or are NaN. Check the data and weights.")
        self.hessian, self.damping = gram.float(), damping
        self.ridge = damping * float(self.hessian.diagonal().cpu().double().mean()) or 1.0
        self._factors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._feedback: dict[tuple[int, int], list[torch.Tensor]] = {}

    def factor(self, run: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """The columns by rising energy, and the Cholesky factor L of XᵀX + λI in that order.

        Runs of `run` columns stay together, and a shorter last one comes first.
        """
        if run not in self._factors:
            energy = self.hessian.diagonal()
            runs = torch.arange(len(energy), device=energy.device).split(run)
            whole = len(energy) // run
            ranks = energy[: whole * run].view(whole, run).sum(1).argsort(stable=True)
            order = torch.cat([*runs[whole:], *(runs[rank] for rank in ranks.tolist())])
            ordered = self.hessian[order]
            for rows in ordered.split(panel_size(len(order), order.device)):
                rows.copy_(rows.index_select(1, order))  # Quicker than one index for both axes.
            ordered.diagonal().add_(self.ridge)
            self._factors[run] = order, self._cholesky(ordered)
        return self._factors[run]

    def feedback(self, share: int, fewest: int = 1) -> list[torch.Tensor]:
        """GPTQ's updates, for steps that each round 1/`share` of the remaining columns at once.

        Each step has a matrix of [remaining columns, the step's columns]. That times the step's
        rounding errors is added to the values that the remaining columns aim at.
        """
        if (share, fewest) not in self._feedback:
            lower, pulls = self.factor()[1], []
            pull, end = torch.empty_like(lower), len(lower)
            while end:
                own = slice(max(0, end - max(fewest, end // share)), end)
                pull[own, end:] = torch.linalg.solve_triangular(
                    lower[own, own], lower[end:, own], upper=False, left=False
                ).T
                pulls.append(pull[: own.start, own])  # A view, which the next steps fill.
                end = own.start
            self._feedback[share, fewest] = pulls[::-1]
        return self._feedback[share, fewest]

    def correction(self, shortfall: torch.Tensor) -> torch.Tensor:
        """((XᵀX + λI)⁻¹ XᵀD)ᵀ, given XᵀD: the change of W whose outputs come nearest to D."""
        order, lower = self.factor()
        change = torch.linalg.solve_triangular(lower, shortfall[order], upper=False)
        change = torch.linalg.solve_triangular(lower.T, change, upper=True)
        return torch.as_tensor(change[order.argsort()].T)

    def _cholesky(self, matrix: torch.Tensor) -> torch.Tensor:
        """Factor in place, by panels. LAPACK takes a second copy, and is slower on some CPUs."""
        size = panel_size(len(matrix), matrix.device)
        for start in range(0, len(matrix), size):
            end = start + size
            panel, known = matrix[start:, start:end], matrix[start:end, :start].contiguous()
            for rows in range(start, len(matrix), 4 * size) if start else ():
                below = matrix[rows : rows + 4 * size]
                below[:, start:end] -= times_transposed(below[:, :start], known)
            with using_threads(1):  # LAPACK's last bits, and so the codes, depend on the threads.
                corner, failed = torch.linalg.cholesky_ex(panel[:size])
            if failed:
                raise CalibError(f"damping={self.damping} is too small for these inputs. Raise it.")
            panel[size:] = torch.linalg.solve_triangular(
                corner.T, panel[size:], upper=True, left=False
            )
            panel[:size], matrix[start:end, end:] = corner, 0
        return matrix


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
    # Each block waits for the one before it, so a wider panel would save a GPU few operations.
    errors, gains, width = weight - rounded, [], max(CPU_PANEL, block_size)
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
