"""The search for the scales and offsets that give the least weighted squared error.

Groups lie along the first axis, [weights in a group, groups in a block, blocks], so that a sum over
a group adds whole vectors. Scales and offsets travel together: [2, groups in a block, blocks].
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice, product

import torch

from calib.nn.blocks import TYPES
from calib.nn.layouts import LAYOUTS, BlockLayout, write_half, write_multipliers
from calib.nn.pieces import rows_at_once
from calib.quantize.ggml.algebra import joined

# Each trial scale puts a group's extreme value this many steps beyond the last level.
_REACHES = tuple(step / 5 for step in sorted(range(-9, 8), key=abs))
_MIRRORED_REACHES = (-0.8, -0.4, -0.2, 0, 0.2, 0.4, 0.8)
_SPAN_REACHES = (0, -0.3, 0.3, -0.6, 0.6, 1)


def fit_scales(
    weight: torch.Tensor, type: str, importance: torch.Tensor, roughly: bool = False
) -> torch.Tensor:
    """Blocks that have their scales, and no codes yet. `importance` has one value a column.

    `roughly` tries only one scale, from the extremes. That is as good if GPTQ moves the weights.
    """
    layout, pieces = LAYOUTS[type], []

    def grouped(matrix: torch.Tensor) -> torch.Tensor:
        return matrix.reshape(-1, layout.groups, layout.group_size).permute(2, 1, 0).contiguous()

    step = rows_at_once("search", weight.shape[1], weight.device)
    weights = grouped(importance.expand(min(step, len(weight)), -1))
    for rows in weight.split(step):
        values = grouped(rows)
        search = _Search(values, weights[..., : values.shape[2]], layout)
        blocks = values.new_zeros(values.shape[2], TYPES[type].block_bytes, dtype=torch.uint8)
        factors = search.free_scales(roughly)
        if layout.groups > 1:
            factors, multipliers = search.in_two_levels(factors)
            write_multipliers(blocks, layout, multipliers[: len(layout.factors)].flatten(0, 1).T)
            factors[1] *= -1  # ggml subtracts these offsets.
        for start, factor in zip(layout.factors, factors, strict=False):
            write_half(blocks, start, factor)
        pieces.append(blocks)
    return joined(pieces)


class _Search:
    def __init__(self, values: torch.Tensor, weights: torch.Tensor, layout: BlockLayout) -> None:
        self.values, self.weights, self.layout = values, weights, layout
        self.total = weights.sum(0)
        self.mean = (weights * values).sum(0) / self.total
        # With offsets, sums are taken around the mean, where they do not cancel.
        self.centred = values - self.mean if layout.has_offsets else values
        self.energy = (weights * self.centred.square()).sum(0)

    def free_scales(self, roughly: bool) -> torch.Tensor:
        """The scale and offset that minimise each group's weighted error, before these two are
        themselves rounded."""
        trials = islice(self._trials(), 1 if roughly else None)
        best = _least(self._fit(trial) for trial in trials)
        for _ in range(2 if self.layout.has_offsets else 1):
            best = self._fit(best)[1]
        return best

    def in_two_levels(self, free: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A block's factors, and its groups' multipliers, that come nearest to the free scales."""
        allowed = self.layout.multipliers
        extreme = free.gather(1, free.abs().argmax(1, keepdim=True))
        factors = (extreme / max(allowed[0], allowed[-1], key=abs)).half().float()
        nearest = snap(free * reciprocal(factors), allowed)
        moves = product((0, -1, 1), (0, -1, 1) if self.layout.has_offsets else (0,))
        trials = snap(nearest + free.new_tensor(list(moves))[..., None, None], allowed)
        multipliers = _least(zip(map(self._error, factors * trials), trials, strict=True))
        both = (factors, self._fit_factors(factors, multipliers).half().float())
        errors = (self._error(one * multipliers).sum(0, keepdim=True) for one in both)
        return _least(zip(errors, both, strict=True)), multipliers

    def _trials(self) -> Iterator[torch.Tensor]:
        levels = self.layout.levels
        least, most = self.values.amin(0), self.values.amax(0)
        if self.layout.has_offsets:
            least = least.clamp(max=0) if self.layout.groups > 1 else least
            for below, above in product(_SPAN_REACHES, repeat=2):
                scale = (most - least) / (levels[-1] + below + above)
                yield torch.stack([scale, least + below * scale])
            return
        extreme = torch.stack([torch.where(most > -least, most, least), torch.zeros_like(most)])
        step = (levels[-1] - levels[0]) / (len(levels) - 1)
        yield from (extreme / (levels[0] - reach * step) for reach in _REACHES)
        if levels[0] != -levels[-1]:
            yield from (extreme / (levels[-1] + reach * step) for reach in _MIRRORED_REACHES)

    def _levels(self, scales: torch.Tensor) -> torch.Tensor:
        shifted = self.values - scales[1] if self.layout.has_offsets else self.values
        return snap(shifted * reciprocal(scales[0]), self.layout.levels)

    def _error(self, scales: torch.Tensor) -> torch.Tensor:
        errors = self._levels(scales).mul_(scales[0]).add_(scales[1]).sub_(self.values)
        return errors.square_().mul_(self.weights).sum(0)

    def _fit(self, trial: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Take the codes q that `trial` gives, and fit scale s and offset o to minimise the error
        Σ w (x - s q - o)². Returns that error, and s and o."""
        levels = self._levels(trial)
        if self.layout.has_offsets:
            mean_level = (self.weights * levels).sum(0) / self.total
            levels -= mean_level
        weighted = self.weights * levels
        agreement, spread = (weighted * self.centred).sum(0), weighted.mul_(levels).sum(0)
        if not self.layout.has_offsets:
            scale = agreement * reciprocal(spread)
            return self.energy - scale * agreement, torch.stack([scale, trial[1]])
        scale = torch.where(spread > 1e-9 * self.total, agreement / spread, trial[0])
        offset = self.mean - scale * mean_level
        if self.layout.groups > 1:  # These types have no positive offsets.
            moment = self.total * mean_level
            through_zero = (agreement + moment * self.mean) / (spread + moment * mean_level)
            scale = torch.where(offset > 0, through_zero.nan_to_num(0, 0, 0), scale)
            offset = offset.clamp(max=0)
        bias = self.total * (self.mean - scale * mean_level - offset).square()
        error = self.energy - scale * (2 * agreement - scale * spread) + bias
        return error, torch.stack([scale, offset])

    def _fit_factors(self, factors: torch.Tensor, multipliers: torch.Tensor) -> torch.Tensor:
        """Each block's factors by least squares, given its codes, or NaN if none solve it."""

        def inner(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
            return (self.weights * a * b).sum(0).sum(0, keepdim=True)

        a, b = self._levels(factors * multipliers) * multipliers[0], multipliers[1]
        aa, ax = inner(a, a), inner(a, self.values)
        if not self.layout.has_offsets:
            return torch.stack([ax / aa, factors[1]])
        ab, bb, bx = inner(a, b), inner(b, b), inner(b, self.values)
        return torch.stack([ax * bb - bx * ab, bx * aa - ax * ab]) / (aa * bb - ab * ab)


def _least(trials: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
    """From pairs of errors and results, the result of least error at each place. NaN never wins."""
    pairs = iter(trials)
    least, best = next(pairs)
    for error, result in pairs:
        best, least = torch.where(error < least, result, best), torch.fmin(error, least)
    return best


def snap(positions: torch.Tensor, levels: Sequence[int]) -> torch.Tensor:
    """Replace each position by its nearest level, in place."""
    positions.clamp_(levels[0], levels[-1])
    if isinstance(levels, range):
        return positions.round_()
    halves = positions.sub_(levels[0]).mul_(2).int().flatten()
    nearest = _by_halves(levels, positions.device).index_select(0, halves)
    return positions.copy_(nearest.view(positions.shape))


def reciprocal(values: torch.Tensor) -> torch.Tensor:
    """1 / values, with 0 in place of infinity: under a scale of 0, any code serves."""
    return values.reciprocal().nan_to_num_(posinf=0, neginf=0)


@cache
def _by_halves(levels: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """The nearest level for each interval of width ½. Levels are integers, so the midpoint between
    two is a multiple of ½. Looking it up is ten times as fast as a search."""
    values = torch.tensor(levels, dtype=torch.float32, device=device)
    middles = torch.arange(levels[0] + 0.25, levels[-1] + 0.5, 0.5, device=device)
    return values[(middles[:, None] - values).abs().argmin(1)]
