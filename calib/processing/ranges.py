"""Whether a checkpoint's statistics are sound, and whether data fits them."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.files.arrays import Array

_PAIRS = (("min", "max"), ("q01", "q99"), ("q10", "q90"))
_MARGIN = 0.5  # of the training range. A gripper of -1 where 0 to 1 was learnt is out by 1.
_NARROW = 0.025  # of the training range. Radians in place of degrees cover at most 0.017.
_SPIKES = 0.1  # of the steps. Real sensors give a few values that only the extremes foretell.
_FIX = "Check the units, the order of the columns and the gripper's convention."
_USE_DATASETS = "Mend them, or use the dataset's with model.statistics=dataset."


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
    """How [steps, width] values differ from the training data. Only a `whole_motion` can be too
    narrow. The words hold no value of the data, so that one cause gives one warning."""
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
    """Empty unless all are finite numbers."""
    try:
        array = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError, OverflowError):
        return np.empty(0)
    return array if (np.abs(array) <= np.finfo(np.float32).max).all() else np.empty(0)
