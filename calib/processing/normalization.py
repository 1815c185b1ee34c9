"""Normalises states and actions by their statistics, and turns answers back into real units."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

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
class Scaler:
    """The affine map of every family: normalised = (real - start) / divisor - shift.

    It is computed in the type of `start`. The families write this map in ways that round
    differently, and the last bit can change a token, so each chooses the terms as its own code
    does.
    """

    start: Array
    divisor: Array
    shift: int
    units: Array
    """The inverse map, [2, ..., width]: real = normalised × units[0] + units[1]."""
    clips: bool = False
    """Whether the result is clipped to [-1, 1]."""
    is_scaled: Array | bool = True
    """The columns for which this is false keep their real values."""
    is_constant: Array | bool = False
    """The columns for which this is true become 0."""

    @classmethod
    def around(cls, centre: Array, spread: Array, **fields: Any) -> Self:
        """(real - centre) / spread."""
        return cls(centre, spread, 0, np.array([spread, centre]), **fields)

    @classmethod
    def over(cls, low: Array, span: Array, dtype: type = np.float64) -> Self:
        """2 × (real - low) / span - 1."""
        half = span / 2
        return cls(low.astype(dtype), half.astype(dtype), 1, np.array([half, low + half]))

    def __call__(self, values: Array) -> Array:
        real = values.astype(self.start.dtype)
        scaled = (real - self.start) / np.where(self.is_constant, 1, self.divisor) - self.shift
        scaled = scaled.clip(-1, 1) if self.clips else scaled
        return np.where(self.is_constant, 0, np.where(self.is_scaled, scaled, real))


@dataclass(frozen=True)
class Normalizer:
    """A signal's statistics, and the mode that says which two of them scale it.

    It rounds as LeRobot does. A family that rounds otherwise overrides `scaler`.
    """

    mode: str
    statistics: Mapping[str, Any]
    eps: float = 1e-8
    always_add_eps: bool = False
    """Whether `eps` is added to every range. Newer LeRobot only puts it in place of a zero."""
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

    @cached_property
    def pair(self) -> list[Array]:
        """The statistics that the mode needs, in float64. Unsound ones are refused."""
        return sound_statistics(self.statistics, self.needs, self.signal)

    @cached_property
    def scaler(self) -> Scaler:
        """LeRobot works in float32, and leaves its epsilon out of the inverse map."""
        pair, eps = np.array(self.pair, np.float32), np.float32(self.eps)
        first, second = pair.astype(np.float64)
        if self.mode == "MEAN_STD":
            return Scaler(pair[0], pair[1] + eps, 0, np.array([second, first]))
        span = pair[1] - pair[0]
        span = span + eps if self.always_add_eps else np.where(span == 0, eps, span)
        return Scaler(pair[0], span / 2, 1, np.array([second - first, second + first]) / 2)

    def __call__(self, values: Array) -> Array:
        return values.astype(np.float32) if self.mode == "IDENTITY" else self.scaler(values)

    def units(self, width: int) -> Array:
        """[2, width]: a real value is the normalised one times the first row, plus the second."""
        if self.mode == "IDENTITY":
            return np.array([np.ones(width), np.zeros(width)])
        return self.scaler.units.copy()

    def scales_as(self, other: "Normalizer") -> bool:
        pairs = ((self.statistics[name], other.statistics[name]) for name in self.needs)
        return self.mode == other.mode and all(np.array_equal(*p, equal_nan=True) for p in pairs)

    def require_sound(self) -> None:
        sound_statistics(self.statistics, self.needs, self.signal)

    def recorded(self) -> dict[str, Any]:
        """What a set's provenance says about it."""
        values = np.array(self.pair, np.float32).tolist()
        return {"mode": self.mode, **dict(zip(self.needs, values, strict=True))}
