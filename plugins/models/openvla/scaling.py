"""Scaling actions and states to [-1, 1], and the tokens that stand for actions."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.processing.ranges import sound_statistics

VOCABULARY = 32000
_EDGES = np.linspace(-1, 1, 256)
BIN_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_MOTIONS = 6


class Scaling:
    def __init__(self, statistics: Mapping[str, Any], name: str, of_joints: bool) -> None:
        """Joints are all scaled, by their extremes; others by quantiles, but for the gripper."""
        self.statistics = statistics
        extremes = ("min", "max") if statistics.keys() & {"min", "max"} else ()
        self.bounds = "extremes" if of_joints and extremes else "quantiles"
        ends = extremes if self.bounds == "extremes" else ("q01", "q99")
        *stated, self.low, self.high = sound_statistics(statistics, (*extremes, *ends), name)
        self.width = len(self.low)
        self.constant = stated[0] == stated[1] if stated else np.zeros(self.width, bool)
        usual = np.arange(self.width) < (
            _MOTIONS if name == "action" and not of_joints else self.width
        )
        mask = statistics.get("mask", usual.tolist())
        if (
            not isinstance(mask, list)
            or len(mask) != self.width
            or any(m not in (0, 1) for m in mask)
        ):
            raise CalibError(
                f"The checkpoint's {name} mask is not {self.width} values of true or false. "
                "Mend it, or use the dataset's statistics with model.statistics=dataset."
            )
        self.scaled = np.array(mask, bool)
        # Each rounding is where the original's is, which makes the tokens equal.
        span = self.high - self.low + 1e-8
        self._low, self._span = self.low.astype(np.float32), span.astype(np.float32)
        self._units = np.where(self.scaled, [span / 2, span / 2 + self.low], [[1], [0]])

    def __call__(self, values: Array) -> Array:
        """As in training, which zeroes the columns that never change."""
        return np.where(self.constant, np.float32(0), self.as_deployed(values))

    def as_deployed(self, values: Array) -> Array:
        inside = (2 * (values - self._low) / self._span - 1).clip(-1, 1)
        return np.where(self.scaled, inside, values)

    @property
    def units(self) -> Array:
        """[2, width]: a real value is the normalised one times the first row, plus the second."""
        return self._units.copy()

    def recorded(self) -> dict[str, Any]:
        return {"low": self.low.tolist(), "high": self.high.tolist(), "mask": self.scaled.tolist()}


def encode(actions: Array) -> Array:
    return np.asarray(VOCABULARY - _EDGES.searchsorted(actions.clip(-1, 1), "right"), np.int64)
