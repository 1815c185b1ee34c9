"""Frames of a video file by number, decoding as few others as the keyframes allow."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import av

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.plugins.datasets.images import require_image_size

_TOLERANCE = 0.25  # of a frame's duration
# Only real containers: FFmpeg would follow a playlist saved as .mp4 to other files or hosts.
_OPEN_OPTIONS = {"format_whitelist": "mov,mp4,matroska,webm,avi", "protocol_whitelist": "file"}


class Video:
    def __init__(self, path: Path, fps: float | None = None) -> None:
        """Frame n is the one shown n / `fps` seconds in; by default, at the file's own rate."""
        self.path = path
        try:
            self._decoding = av.open(f"file:{path}", options=_OPEN_OPTIONS)
            self._probing = av.open(f"file:{path}", options=_OPEN_OPTIONS)
            self._stream = self._decoding.streams.video[0]
            require_image_size(self._stream.height, self._stream.width)
        except (av.FFmpegError, IndexError, AttributeError) as error:
            raise DamagedDataError(f"{path} is not a readable video ({error}).") from None
        self.fps = fps or float(self._stream.guessed_rate or self._stream.average_rate or 0)
        self._ticks_per_frame = 1 / (self.fps * float(self._stream.time_base or 1))
        self._start = self._stream.start_time or 0
        self._frames: Iterator[av.VideoFrame] = iter(())
        self._last: int | None = None
        self.decoded = 0

    def __len__(self) -> int:
        """The frames that the container lists; 0 if it does not say."""
        return self._stream.frames

    def read(self, numbers: Sequence[int]) -> list[Array]:
        return [self._read(number) for number in numbers]

    def _read(self, number: int) -> Array:
        reason = "the file has no such frame"
        try:
            found = self._continue_to(number) if self._should_continue(number) else None
            # Reordered frames can lie before their keyframe, so a miss is retried further back.
            for back in (0, 16, number):
                if found is None:
                    self._decoding.seek(self._tick(max(0, number - back)), stream=self._stream)
                    self._frames = self._decoding.decode(self._stream)
                    found = self._continue_to(number)
            if found is not None and not found.is_corrupt:
                self._last = number
                return found.to_ndarray(format="rgb24")
        except av.FFmpegError as error:
            reason = str(error)
        self._last = None
        codec = self._stream.codec_context.codec.canonical_name
        raise DamagedDataError(f"frame {number} of {self.path} ({codec}) cannot be read: {reason}.")

    def _should_continue(self, number: int) -> bool:
        """Whether no keyframe lies between here and there, so that seeking would gain nothing."""
        if self._last is None or number <= self._last:
            return False
        if number == self._last + 1:
            return True
        stream = self._probing.streams.video[0]
        self._probing.seek(self._tick(number), stream=stream)
        keyframe = next(self._probing.demux(stream)).pts
        return keyframe is not None and keyframe <= self._tick(self._last + 1)

    def _continue_to(self, number: int) -> av.VideoFrame | None:
        for frame in self._frames:
            self.decoded += 1
            if frame.pts is None:
                return None
            ahead = (frame.pts - self._start) / self._ticks_per_frame - number
            if ahead > -_TOLERANCE:
                return frame if ahead < _TOLERANCE else None
        return None

    def _tick(self, number: int) -> int:
        return self._start + int((number + _TOLERANCE) * self._ticks_per_frame)
