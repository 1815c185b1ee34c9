"""Reads a video's frames by number, and decodes as few others as its keyframes allow."""

import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.cache import cached, file_stamp
from calib.plugins.datasets.images import require_image_size

# Only real containers are allowed, since FFmpeg would follow a playlist saved as .mp4 to other
# files or hosts.
_OPEN_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}
_LARGE_BYTES = 2**24
_KEYFRAME_FLAG = 1  # Other flags mark frames that are not shown.


class _Ticks(NamedTuple):
    shown: list[int]
    keyframes: list[int]


class Video:
    """Frame n is the n-th that the file really holds, however uneven their times are."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._file = av.open(f"file:{path}", options=_OPEN_OPTIONS, metadata_errors="ignore")
            # PyAV's reference cycles would keep the file open until a garbage collection.
            weakref.finalize(self, self._file.close)
            self._stream = self._file.streams.video[0]
            require_image_size(self._stream.height, self._stream.width)
            self._ticks, self._keyframes = map(np.asarray, self._timeline())
        except (av.FFmpegError, IndexError, AttributeError) as error:
            raise DamagedDataError(f"{path} is not a readable video ({error}).") from None
        self.times: Array = self._ticks * float(self._stream.time_base or 1)
        """When each frame is shown, in seconds."""
        self.fps = float(self._stream.guessed_rate or self._stream.average_rate or 0)
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._last: int | None = None
        self.decoded = 0

    def __len__(self) -> int:
        return len(self._ticks)

    def read(self, numbers: Sequence[int]) -> list[Array]:
        return [self._read(number) for number in numbers]

    def _timeline(self) -> _Ticks | tuple[Array, Array]:
        """The times of all frames and of the keyframes. A large file's are cached, as listing is
        slow."""
        if self.path.stat().st_size < _LARGE_BYTES:
            return self._list_frames()
        return self._even_frames() or cached(
            "videos", str(self.path), _Ticks, self._list_frames, file_stamp([self.path])
        )

    def _even_frames(self) -> tuple[Array, Array] | None:
        """The times from the container's index, if it is complete and even and the last frame
        exists."""
        stream = self._stream
        entries = getattr(stream, "index_entries", ())  # Older PyAV lacks it.
        if not 2 < len(entries) == stream.frames or stream.start_time is None:
            return None
        pairs = ((entry.timestamp, entry.flags) for entry in entries)
        decoded, flags = np.fromiter(pairs, (np.int64, 2), len(entries)).T
        if np.ptp(np.diff(decoded)) or (flags > _KEYFRAME_FLAG).any():
            return None
        ticks = decoded - decoded[0] + stream.start_time
        with av.open(f"file:{self.path}", options=_OPEN_OPTIONS, metadata_errors="ignore") as file:
            file.seek(int(ticks[-1]), stream=file.streams.video[0])
            last = [p.pts or 0 for p in file.demux(file.streams.video[0]) if p.size]
        return (ticks, ticks[flags > 0]) if max(last, default=None) == ticks[-1] else None

    def _list_frames(self) -> _Ticks:
        """The times from every packet, since the header's count may be absent or too high."""
        shown, keyframes = [], []
        for packet in self._file.demux(self._stream):
            tick = packet.dts if packet.pts is None else packet.pts
            if tick is not None and packet.size:
                if not packet.is_discard:  # A cut without re-encoding leaves such frames behind.
                    shown.append(tick)
                if packet.is_keyframe:
                    keyframes.append(tick)
        return _Ticks(sorted(shown), sorted(keyframes))

    def _read(self, number: int) -> Array:
        reason = "the file has no such frame, or two at its time"
        try:
            found = self._find(number) if 0 <= number < len(self) else None
            if found is not None and not found.is_corrupt:
                self._last = number
                return found.to_ndarray(format="rgb24")
        except av.FFmpegError as error:
            self._last = None
            raise self._unreadable(number, str(error)) from None
        self._last = None
        raise self._unreadable(number, reason)

    def _unreadable(self, number: int, reason: str) -> DamagedDataError:
        codec = self._stream.codec_context.codec.canonical_name
        return DamagedDataError(
            f"frame {number} of {self.path} ({codec}) cannot be read: {reason}."
        )

    def _find(self, number: int) -> av.VideoFrame | None:
        tick = int(self._ticks[number])
        if np.count_nonzero(self._ticks[max(0, number - 1) : number + 2] == tick) > 1:
            return None
        earlier = self._keyframes[: np.searchsorted(self._keyframes, tick, side="right")]
        # Reordered frames can depend on the keyframe before theirs, so a miss is retried there.
        starts = [*earlier[:-3:-1].tolist(), int(min([self._ticks[0], *earlier[:1]]))]
        found = None
        if self._last is not None and self._last < number:
            is_near = starts[0] <= self._ticks[self._last + 1]
            found = self._continue_to(tick) if is_near else None
        for start in starts:
            if found is None:
                self._file.seek(start, stream=self._stream)
                self._frames = self._file.decode(self._stream)
                found = self._continue_to(tick)
        return found

    def _continue_to(self, tick: int) -> av.VideoFrame | None:
        for frame in self._frames:
            self.decoded += 1
            if frame.pts is None or frame.pts >= tick:
                return frame if frame.pts == tick else None
        return None
