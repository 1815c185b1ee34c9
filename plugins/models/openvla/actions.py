"""Scaling actions to [-1, 1], and the tokens that stand for them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.files.arrays import Array

_VOCABULARY = 32000
_EDGES = np.linspace(-1, 1, 256)


class Scaling:
    def __init__(self, statistics: Mapping[str, Any], by_extremes: bool, scaled: Array) -> None:
        """`scaled` is false for the dimensions that pass through."""
        names = ("min", "max") if by_extremes else ("q01", "q99")
        self.low, self.high = (np.array(statistics[name], np.float64) for name in names)
        self.scaled = np.array(statistics.get("mask", scaled), bool)
        self.constant = np.equal(statistics["min"], statistics["max"])

    def __call__(self, values: Array) -> Array:
        # Each rounding is where the original's is, which makes the tokens equal.
        span = (self.high - self.low + 1e-8).astype(np.float32)
        inside = np.clip(2 * (values - self.low.astype(np.float32)) / span - 1, -1, 1)
        return np.where(self.constant, np.float32(0), np.where(self.scaled, inside, values))

    @property
    def units(self) -> Array:
        """[2, width]: a real value is the normalised one times the first row, plus the second."""
        half = 0.5 * (self.high - self.low + 1e-8)
        return np.where(self.scaled, [half, half + self.low], [[1], [0]])

    def recorded(self) -> dict[str, Any]:
        return {"low": self.low.tolist(), "high": self.high.tolist(), "mask": self.scaled.tolist()}


def encode(actions: Array) -> Array:
    return np.asarray(_VOCABULARY - np.digitize(actions.clip(-1, 1), _EDGES), np.int64)


def decode(ids: Array) -> Array:
    midpoints = (_EDGES[:-1] + _EDGES[1:]) / 2
    return np.asarray(midpoints[np.clip(_VOCABULARY - ids - 1, 0, len(midpoints) - 1)])
