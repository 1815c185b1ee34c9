"""Finds the nearest of a type's levels."""

from collections.abc import Sequence
from functools import cache

import torch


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
