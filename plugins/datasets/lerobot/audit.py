"""Checks a dataset's metadata against its other metadata and against its data."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.contracts.episodes import Index
from calib.files.arrays import Array
from calib.files.documents import read_json, read_json_lines
from calib.plugins.datasets.lerobot.data_files import DataFiles
from calib.plugins.datasets.lerobot.metadata import INFO, Info, MetaFolder
from calib.plugins.datasets.lerobot.tables import column, scalars
from calib.plugins.datasets.video import Video

_RATE_TOLERANCE = 0.01  # With this tolerance, 29.97 frames a second count as 30.
OTHER_TASKS = (
    "The list of episodes gives other tasks than the rows' task_index does, as after a faulty "
    "merge, for {}. The rows' are used, as in LeRobot."
)
_WHOLE, _BY_EPISODE = "meta/stats.json", "meta/episodes_stats.jsonl"
_STATISTICS = ("mean", "std", "min", "max")


def audit_tasks(meta: MetaFolder, index: Index) -> None:
    differing = []
    for episode in index.episodes:
        listed = meta.listing.rows[int(episode.address[0])]["tasks"]
        texts = [task.split() for task in listed if isinstance(task, str) and task.strip()]
        if texts and episode.task and episode.task.split() not in texts:
            differing.append(f"episode {episode.address[0]}")
    if differing:
        index.warnings.append(OTHER_TASKS.format(shortlist(differing)))


def audit_totals(meta: MetaFolder, data: DataFiles, index: Index) -> None:
    """Compare the list of episodes with the stated totals and with the data files."""
    listed, info = meta.listing.rows, meta.info
    unlisted = _stored_episodes(meta, data) - listed.keys()
    counted = len(listed) if info.total_episodes is None else info.total_episodes
    is_numbered_in_turn = max(listed, default=0) < counted <= len(listed) + 10**5
    if counted > len(listed) and is_numbered_in_turn:
        unlisted |= set(range(counted)) - listed.keys()
    index.missing += [f"episode {n} (not in the list of episodes)" for n in sorted(unlisted)]
    lengths = [row.get("length") for row in listed.values()]
    if counted not in (len(listed), len(listed) + len(unlisted)):
        index.warnings.append(f"{INFO} counts {counted} episodes, and {len(listed)} are listed.")
    elif counted == len(listed) and None not in lengths:
        steps = sum(filter(None, lengths))
        if info.total_frames not in (None, steps):
            index.warnings.append(
                f"{INFO} counts {info.total_frames} frames, and the listed episodes have {steps}."
            )
    named = {meta.file_of(row) for row in listed.values()} if data.unreadable else set()
    index.missing += [
        f"the episodes of {name} ({reason.rstrip('.')})"
        for name, reason in data.unreadable.items()
        if name not in named
    ]


def audit_splits(meta: MetaFolder, splits: Sequence[range], index: Index) -> None:
    if outside := [f"episode {n}" for n in meta.listing.rows if not any(n in s for s in splits)]:
        index.warnings.append(f"Left out, being in no split of {INFO}: {shortlist(outside)}.")


def _stored_episodes(meta: MetaFolder, data: DataFiles) -> set[int]:
    if not meta.info.is_v3:
        names = (re.search(r"/episode_(\d{1,15})\.parquet$", name) for name in data.files)
        return {int(name[1]) for name in names if name}
    local = data.files if meta.source.commit is None else ()
    return {episode for name in local for episode in data.contents(name)}


def audit_widths(info: Info, table: pa.Table, keys: Sequence[str], index: Index) -> None:
    for key in keys:
        feature, width = info.features[key], column(table, key).shape[1]
        if len(table) and feature.shape and feature.width != width:
            index.warnings.append(
                f"{INFO} gives {key} {feature.width} values, and its rows have {width}, "
                "which are used."
            )


def other_rate(info: Info, table: pa.Table) -> float | None:
    """The rate of an episode's timestamps, if they are even and it is not the stated one."""
    if "timestamp" not in table.column_names:
        return None
    counts = scalars(table, "frame_index") if "frame_index" in table.column_names else None
    rate = _even_rate(scalars(table, "timestamp"), counts)
    return None if rate is None or _agree(rate, info.fps) else rate


def is_video_at_stated_rate(label: str, info: Info, rate: float, video: Video) -> bool:
    """Whether the video has the stated rate, given that the timestamps have another.

    If the video agrees with the timestamps, the stated rate is wrong, and is refused.
    """
    shown = _even_rate(video.times[:1000]) or video.fps
    if _agree(shown, rate):
        raise CalibError(
            f"{INFO} of {label} gives fps {info.fps:g}, but its timestamps and its videos have "
            f"{rate:.4g} frames a second. Correct the file, or set dataset.fps={rate:.4g}."
        )
    return _agree(shown, info.fps)


def _even_rate(seconds: Array, counts: Array | None = None) -> float | None:
    counts = np.arange(len(seconds)) if counts is None else counts
    if len(seconds) < 3 or not np.isfinite(seconds).all() or counts[-1] <= counts[0]:
        return None
    period = (float(seconds[-1]) - float(seconds[0])) / float(counts[-1] - counts[0])
    drift = np.abs(seconds - seconds[0] - (counts - counts[0]) * period).max()
    return 1 / period if drift < 0.02 * period else None


def _agree(rate: float, other: float) -> bool:
    return math.isclose(rate, other, rel_tol=_RATE_TOLERANCE)


def stated_statistics(
    meta: MetaFolder, keys: Sequence[str], example: Array
) -> dict[str, list[float]] | None:
    """The mean, deviation and extremes that the metadata states, if they can be trusted.

    They must count exactly the listed steps, and `example` must lie within their range. Quantiles
    are never taken, since LeRobot merges them from each episode's and so they are not exact.
    """
    with suppress(DamagedDataError, LookupError, TypeError, ValueError):
        parts = _stated_parts(meta)
        pooled = np.concatenate([_pooled(parts, key) for key in keys], axis=1)
        mean, std, low, high = pooled
        slack = 1e-5 * np.maximum(np.abs(low), np.abs(high))
        values = np.vstack([example, mean])
        if np.isfinite(pooled).all() and ((low - slack <= values) & (values <= high + slack)).all():
            # Summing squares in float32 can leave a deviation of 0 for a column that varies.
            is_sound = ((std > 0) | (low == high)).all()
            return dict(zip(_STATISTICS, pooled.tolist(), strict=True)) if is_sound else None
    return None


def _stated_parts(meta: MetaFolder) -> list[tuple[int, Any]]:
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
        for name in _STATISTICS
    )
    mean = np.average(means, 0, counts)
    variance = np.average(stds**2 + (means - mean) ** 2, 0, counts)
    return np.stack([mean, np.sqrt(variance), lows.min(axis=0), highs.max(axis=0)])
