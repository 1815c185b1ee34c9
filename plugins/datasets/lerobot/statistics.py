"""The statistics that the metadata states, where they are those of the listed episodes.

Quantiles are never taken: LeRobot merges them from each episode's, so they are not the dataset's.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.documents import read_json, read_json_lines
from calib.plugins.datasets.lerobot.metadata import Metadata

_WHOLE, _BY_EPISODE = "meta/stats.json", "meta/episodes_stats.jsonl"
_NAMES = ("mean", "std", "min", "max")


def stated_statistics(
    meta: Metadata, keys: Sequence[str], example: Array
) -> dict[str, list[float]] | None:
    """None unless they count exactly the listed steps, and `example` lies within their range."""
    with suppress(DamagedDataError, LookupError, TypeError, ValueError):
        parts = _parts(meta)
        pooled = np.concatenate([_pooled(parts, key) for key in keys], axis=1)
        mean, std, low, high = pooled
        slack = 1e-5 * np.maximum(np.abs(low), np.abs(high))
        values = np.vstack([example, mean])
        if np.isfinite(pooled).all() and ((low - slack <= values) & (values <= high + slack)).all():
            # A spread of 0 in a column that varies is what summing squares in float32 can leave.
            is_sound = ((std > 0) | (low == high)).all()
            return dict(zip(_NAMES, pooled.tolist(), strict=True)) if is_sound else None
    return None


def _parts(meta: Metadata) -> list[tuple[int, Any]]:
    """Stated statistics, each with the number of steps that they should cover."""
    lengths = {number: row["length"] for number, row in meta.listing.rows.items()}
    if not meta.info.is_v3 and meta.source.has(_BY_EPISODE):
        lines = read_json_lines(meta.source.path(_BY_EPISODE))
        stated = {line["episode_index"]: line["stats"] for line in lines}
        return [(length, stated[number]) for number, length in lengths.items()]
    if not meta.source.has(_WHOLE):
        raise LookupError(_WHOLE)
    return [(sum(lengths.values()), read_json(meta.source.path(_WHOLE)))]


def _pooled(parts: Sequence[tuple[int, Any]], key: str) -> Array:
    counts = [count for count, _ in parts]
    if counts != [np.ravel(stated[key]["count"])[0] for _, stated in parts]:
        raise ValueError("they were taken over other steps")
    means, stds, lows, highs = (
        np.array([np.ravel(stated[key][name]) for _, stated in parts], np.float64)
        for name in _NAMES
    )
    mean = np.average(means, 0, counts)
    variance = np.average(stds**2 + (means - mean) ** 2, 0, counts)
    return np.stack([mean, np.sqrt(variance), lows.min(axis=0), highs.max(axis=0)])
