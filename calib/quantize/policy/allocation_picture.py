"""Lays a policy's matrices out as grids, for the report's picture of where the bits went."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Item = Mapping[str, Any]
"""An entry of the report's `allocation`."""

_PALEST_BITS, _DARKEST_BITS = 1.5, 8.5
_NUMBERED = re.compile(r"(.*)\.(\d+)")


@dataclass(frozen=True)
class Grid:
    """A stack of like blocks, or else the matrices of a part that lie in no stack."""

    part: str
    stack: str | None
    blocks: list[str]
    matrices: dict[str, dict[str, Item]]
    """The items, by the matrix's name within its block and then by block."""
    costs: dict[str, float]
    """Each block's predicted share of the squared error."""


def grids(allocation: Sequence[Item]) -> list[Grid]:
    found: dict[tuple[str, str | None], Grid] = {}
    for item in allocation:
        numbered = _NUMBERED.fullmatch(item["block"] or "")
        stack, block = numbered.groups() if numbered else (None, "")
        name = item["tensor"].removesuffix(".weight")
        name = name.removeprefix(f"{item['block']}.") if stack else _end_of(name)
        empty = Grid(item["part"], stack and _end_of(stack, 3), [], {}, defaultdict(float))
        grid = found.setdefault((item["part"], stack), empty)
        if block in grid.matrices.get(name, ()):  # Two towers may end in the same words.
            name = item["tensor"]
        if block not in grid.blocks:
            grid.blocks.append(block)
        grid.matrices.setdefault(name, {})[block] = item
        grid.costs[block] += item["cost"] or 0
    return list(found.values())


def darkness(bits: float) -> float:
    """How dark a cell is, from 0 to 1. All reports share the scale, so two can be compared."""
    share = math.log(bits / _PALEST_BITS) / math.log(_DARKEST_BITS / _PALEST_BITS)
    return min(1.0, max(0.0, share))


def _end_of(path: str, words: int = 2) -> str:
    return ".".join(path.split(".")[-words:])
