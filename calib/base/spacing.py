"""Choosing a few of many, evenly."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np

T = TypeVar("T")


def evenly_spaced(items: Sequence[T], most: int) -> Sequence[T]:
    """At most `most` items, from the first to the last. 1 takes the middle one, and -1 all."""
    if most < 0 or len(items) <= most:
        return items
    positions = [len(items) // 2] if most == 1 else np.linspace(0, len(items) - 1, most).round()
    return [items[int(position)] for position in positions]
