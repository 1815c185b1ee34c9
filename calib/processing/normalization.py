"""Checks the statistics of states and actions, and scales values by them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.files.arrays import Array

_PAIRS = (("min", "max"), ("q01", "q99"), ("q10", "q90"))
_MARGIN = 0.5  # of the training range. A gripper of -1 where 0 to 1 was learnt is out by 1.
_NARROW = 0.025  # of the training range. Radians in place of degrees cover at most 0.017.
_SPIKES = 0.1  # of the steps. Real sensors give a few values that only the extremes foretell.
_FIX = "Check the units, the order of the columns and the gripper's convention."
_USE_DATASETS = "Mend them, or use the dataset's with model.statistics=dataset."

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
        """The width of the data that the statistics were taken from."""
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


def sound_statistics(
    stated: Mapping[str, Any], names: tuple[str, ...], what: str, fix: str = _USE_DATASETS
) -> list[Array]:
    """The named statistics in float64: finite, equally long, and each pair in order."""
    arrays = [_numbers(stated.get(name)) for name in names]
    for name, values in zip(names, arrays, strict=True):
        if not values.size:
            raise CalibError(
                f"The checkpoint's {what} {name} is not a list of finite numbers. {fix}"
            )
        if len(values) != len(arrays[0]):
            raise CalibError(
                f"The checkpoint's {what} {names[0]} has {len(arrays[0])} values, and its {name} "
                f"has {len(values)}. {fix}"
            )
    found = dict(zip(names, arrays, strict=True))
    spans = {
        f"{high} less {low}": found[high] - found[low]
        for low, high in _PAIRS
        if {low, high} <= found.keys()
    }
    for name, span in (spans | {"std": found.get("std", np.zeros(1))}).items():
        if (span < -1e-6).any():
            raise CalibError(f"The checkpoint's {what} {name} is negative. {fix}")
    return arrays


def misfit(values: Array, statistics: Mapping[str, Any], whole_motion: bool = False) -> str | None:
    """Say how [steps, width] values differ from the training data, or None if they fit.

    Only a `whole_motion` can be too narrow. The text holds no value of the data, so that one cause
    gives one warning.
    """
    low, high, tail = _training_range(statistics)
    if len(low) != values.shape[1] or not len(values):
        return None
    ordered, rare = np.sort(values, axis=0), int(tail * len(values))
    least, most, span = ordered[rare], ordered[-1 - rare], high - low
    margin = _MARGIN * span + 1e-5 * (1 + np.abs(low))
    if len(outside := np.flatnonzero((least < low - margin) | (most > high + margin))):
        columns = (f"column {n} ({low[n]:.3g} to {high[n]:.3g})" for n in outside)
        return f"lies far outside the checkpoint's statistics in {shortlist(columns, 3)}. {_FIX}"
    moving = (most > least) & (span > 0)
    narrow = moving & (most - least < _NARROW * span)
    if whole_motion and narrow.sum() >= max(3, 0.75 * moving.sum()):
        return (
            f"moves through under {_NARROW:.1%} of the range in the checkpoint's statistics. {_FIX}"
        )
    return None


def _training_range(statistics: Mapping[str, Any]) -> tuple[Array, Array, float]:
    """The extremes, or a generous guess at them, and the share of steps that may lie beyond."""
    stated = {name: _numbers(values) for name, values in statistics.items()}
    for widening, (first, second) in zip((0, 1, 2, 5), (*_PAIRS, ("mean", "std")), strict=True):
        a, b = stated.get(first, np.empty(0)), stated.get(second, np.empty(0))
        if a.size and a.shape == b.shape:
            low, high, reach = (a, a, b) if second == "std" else (a, b, b - a)
            return low - widening * reach, high + widening * reach, _SPIKES if widening else 0
    return np.empty(0), np.empty(0), 0


def _numbers(values: Any) -> Array:
    """The values as a flat array, which is empty unless all are finite numbers."""
    try:
        array = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.empty(0)
    return array if (np.abs(array) <= np.finfo(np.float32).max).all() else np.empty(0)
