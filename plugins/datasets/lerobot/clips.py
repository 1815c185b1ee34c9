"""Which frame of which video a step shows.

The frames that a video really holds for an episode are compared with its rows. With as many,
step n shows the n-th. With more, the timestamps say which. With fewer, nobody knows which were
lost, so the episode is damaged.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.plugins.datasets.lerobot.metadata import MetaFolder
from calib.plugins.datasets.lerobot.tables import scalars
from calib.plugins.datasets.video import Video


@dataclass(frozen=True, slots=True)
class Clip:
    """An episode's part of a video, as the list of episodes gives it."""

    episode: int
    name: str
    length: int
    start: float
    end: float = 0.0


class Clips:
    """Finds each episode's frames in the videos of one camera."""

    def __init__(self, meta: MetaFolder, camera: str) -> None:
        self._meta, self._camera = meta, camera
        self._videos: Recent[Video] = Recent(2)
        self._shares: Recent[dict[int, range | str]] = Recent(8)

    @cached_property
    def by_episode(self) -> dict[int, Clip]:
        """The clip of each episode whose video exists."""
        rows, prefix = self._meta.listing.rows, f"videos/{self._camera}"
        has_offsets = any(f"{prefix}/from_timestamp" in row for row in rows.values())
        if self._meta.info.is_v3 and not has_offsets:
            return self._by_counting()
        return {
            number: Clip(
                number, name, row.get("length") or 0, start, row.get(f"{prefix}/to_timestamp", 0)
            )
            for number, row in rows.items()
            if (name := self._meta.file_of(row, self._camera))
            and (start := row.get(f"{prefix}/from_timestamp", 0)) is not None
        }

    @cached_property
    def _in_file(self) -> dict[str, list[Clip]]:
        found = defaultdict(list)
        for clip in sorted(self.by_episode.values(), key=lambda clip: (clip.start, clip.length)):
            found[clip.name].append(clip)
        return found

    @cached_property
    def overlapping(self) -> set[int]:
        """The episodes whose clips overlap according to the list of episodes."""
        pairs = (pair for clips in self._in_file.values() for pair in pairwise(clips))
        fps = self._meta.info.fps
        close = ((a, b) for a, b in pairs if (b.start - a.start) * fps < a.length - 0.5)
        return {clip.episode for pair in close for clip in pair}

    def video(self, episode: int) -> Video:
        if episode not in self.by_episode:
            raise DamagedDataError(f"its video of {self._camera} is missing.")
        return self._open(self.by_episode[episode].name)

    def frames(self, episode: int, table: pa.Table) -> Array:
        """For each row of an episode, the number of its frame in the video."""
        video, clip = self.video(episode), self.by_episode[episode]
        clips = self._in_file[clip.name]
        share = self._shares.get(clip.name, lambda: _divide(video, clips, self._meta.info.fps))
        own = share[episode]
        if isinstance(own, str):
            raise DamagedDataError(own)
        if len(own) == len(table):
            return np.arange(own.start, own.stop)
        counts = f"{clip.name} has {len(own)} frames for its {len(table)} steps"
        if len(own) < len(table):
            raise DamagedDataError(f"{counts}, and which were lost is unknown.")
        seconds = self._seconds(table)
        if seconds is None or not (np.diff(seconds) > 0).all() or not np.isfinite(seconds).all():
            raise DamagedDataError(f"{counts}, and no rising timestamps say which are theirs.")
        times = _clock(video, clips[0].start + seconds[:1].sum())
        numbers = _nearest(times, clip.start + seconds)
        is_off = np.abs(times[numbers] - clip.start - seconds) > _period(video) / 2
        if (is_off := is_off | (numbers < own.start) | (numbers >= own.stop)).any():
            raise DamagedDataError(f"{counts}, and none at the time of step {is_off.argmax()}.")
        return numbers

    def _seconds(self, table: pa.Table) -> Array | None:
        if "timestamp" in table.column_names:
            return scalars(table, "timestamp").astype(np.float64)
        if "frame_index" in table.column_names:
            return scalars(table, "frame_index") / self._meta.info.fps
        return None

    def _open(self, name: str) -> Video:
        return self._videos.get(name, lambda: Video(self._meta.source.path(name)))

    def _by_counting(self) -> dict[int, Clip]:
        """With no offsets recorded, the videos must hold exactly the listed episodes, in order."""
        lengths = {n: row.get("length") or 0 for n, row in self._meta.listing.rows.items()}
        names = [n for n in self._meta.source.walk(f"videos/{self._camera}") if n.endswith(".mp4")]
        ends = list(accumulate(len(self._open(name)) for name in names))
        starts, firsts = [0, *accumulate(lengths.values())], [0, *ends]
        if names and (ends[-1] != starts[-1] or not set(ends) <= set(starts)):
            raise DamagedDataError(
                f"the episode table does not say where each episode lies in {self._camera}, "
                f"whose {ends[-1]} frames do not match the {starts[-1]} steps."
            )
        files = np.searchsorted(ends, starts, side="right").tolist()
        return {
            number: Clip(number, names[file], length, (start - firsts[file]) / self._meta.info.fps)
            for (number, length), start, file in zip(lengths.items(), starts, files, strict=False)
            if file < len(names)
        }


def _divide(video: Video, clips: Sequence[Clip], fps: float) -> dict[int, range | str]:
    """Each episode's frames, from its start to the next one's, or the reason why it has none."""
    count, name = len(video), clips[0].name
    starts = np.array([clip.start for clip in clips])
    lengths = np.array([clip.length for clip in clips])
    firsts = np.cumsum(lengths) - lengths
    is_exact = lengths.sum() == count and (np.abs(starts * fps - firsts) < 0.5).all()
    if count and not is_exact:
        times, period = _clock(video, starts[0]), _period(video)
        firsts = np.where(starts > times[-1] + period / 2, count, _nearest(times, starts))
        # Frames that two episodes claim are needed only once.
        room = np.append(np.round(np.diff(starts) / period), np.inf)
        is_short = len(clips) > 1 and count < np.minimum(lengths, room).sum()
        if count > lengths.sum():  # Rows were cut, so only the listed end can show a loss.
            is_short = max(clip.end for clip in clips) > times[-1] + 1.5 * period
        if is_short:
            doubt = (
                f"{name} has {count} frames, fewer than are listed for its {len(clips)} episodes. "
                "Which were lost is unknown, so all of them are in doubt."
            )
            return dict.fromkeys((clip.episode for clip in clips), doubt)
    edges = np.minimum([*firsts, count], count).tolist()
    shares: dict[int, range | str] = {
        clip.episode: range(*span) for clip, span in zip(clips, pairwise(edges), strict=True)
    }
    for place, clip in enumerate(clips):
        for later in range(place + 1, len(clips)):
            if not edges[later] < min(edges[place] + clip.length, count):
                break
            pair = clip.episode, clips[later].episode
            clash = f"episodes {min(pair)} and {max(pair)} both claim the same frames of {name}."
            shares |= dict.fromkeys(pair, clash)
            if clips[later].length >= clip.length:
                break  # The later clip reaches at least as far, and will mark the remaining ones.
    return shares


def _clock(video: Video, earliest: float) -> Array:
    """The frames' times, shifted to start at 0 if the list of episodes clearly counts from
    there."""
    is_late = video.times[0] > earliest + _period(video) / 2
    return video.times - video.times[0] if is_late else video.times


def _period(video: Video) -> float:
    gaps = np.diff(video.times[:1000])
    return float(np.median(gaps[gaps > 0])) if gaps.any() else 1 / (video.fps or 1)


def _nearest(times: Array, wanted: Array) -> Array:
    after = np.minimum(np.searchsorted(times, wanted), len(times) - 1)
    before = np.maximum(after - 1, 0)
    return np.where(wanted - times[before] < times[after] - wanted, before, after)
