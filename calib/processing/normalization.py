"""LeRobot's normalisation modes, which native EO-1 checkpoints share but for one epsilon."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.processing.ranges import sound_statistics

_STATISTICS = {
    "IDENTITY": (),
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


@dataclass(frozen=True)
class Normalizer:
    mode: str
    statistics: Mapping[str, Any]
    eps: float = 1e-8
    always_add_eps: bool = False
    """To a range too; newer LeRobot uses it only in place of a range of zero."""
    signal: str = "state or action"

    def __post_init__(self) -> None:
        if self.mode not in _STATISTICS:
            raise CalibError(
                f"The checkpoint normalises by {self.mode}, which is not supported. "
                f"Use one trained with {', '.join(_STATISTICS)}."
            )

    @property
    def needs(self) -> tuple[str, ...]:
        return _STATISTICS[self.mode]

    @property
    def is_complete(self) -> bool:
        return all(name in self.statistics for name in self.needs)

    @property
    def width(self) -> int | None:
        """Of the data that the statistics were taken from."""
        names = (name for name in (*self.needs, "mean", "min") if name in self.statistics)
        return next((np.array(self.statistics[name], object).size for name in names), None)

    def __call__(self, values: Array) -> Array:
        x, eps = values.astype(np.float32), np.float32(self.eps)
        if self.mode == "IDENTITY":
            return x
        first, second = self._pair
        if self.mode == "MEAN_STD":
            return np.asarray((x - first) / (second + eps))
        span = second - first
        span = span + eps if self.always_add_eps else np.where(span == 0, eps, span)
        return np.asarray(2 * (x - first) / span - 1)

    def units(self, width: int) -> Array:
        """[2, width]: a real value is the normalised one times the first row, plus the second."""
        if self.mode == "IDENTITY":
            return np.array([np.ones(width), np.zeros(width)])
        first, second = (values.astype(np.float64) for values in self._pair)
        if self.mode == "MEAN_STD":
            return np.array([second, first])
        return np.array([(second - first) / 2, (second + first) / 2])

    def scales_as(self, other: "Normalizer") -> bool:
        pairs = ((self.statistics[name], other.statistics[name]) for name in self.needs)
        return self.mode == other.mode and all(np.array_equal(*p, equal_nan=True) for p in pairs)

    def require_sound(self) -> None:
        sound_statistics(self.statistics, self.needs, self.signal)

    def recorded(self) -> dict[str, Any]:
        values = (array.tolist() for array in self._pair)
        return {"mode": self.mode, **dict(zip(self.needs, values, strict=True))}

    @cached_property
    def _pair(self) -> list[Array]:
        arrays = sound_statistics(self.statistics, self.needs, self.signal)
        return [array.astype(np.float32) for array in arrays]
