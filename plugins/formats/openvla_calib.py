"""The `OPENVLA_CALIB` version 2 file. Its layout is the original script's, and never changes."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from calib.base import limits
from calib.base.errors import DamagedDataError
from calib.files.arrays import Array, StoredArray, widened

MAGIC = b"OPENVLA_CALIB\0\0\0"
VERSION = 2
_HEADER = struct.Struct("<16sIII20x")
_FLOAT32 = np.dtype("<f4")
_ROWS_AT_ONCE = 64  # Few enough to be widened and written while they are in the cache.


def index_size(count: int) -> int:
    """The bytes before the first frame."""
    return _HEADER.size + 12 * count


def append_frames(path: Path, count: int, frames: Sequence[Array]) -> None:
    """Add frames to a file that will hold `count`, leaving room for its index."""
    with path.open("ab") as file:
        file.write(bytes(max(0, index_size(count) - file.tell())))
        for frame in frames:
            for row in range(0, len(frame), _ROWS_AT_ONCE):
                rows = widened(frame[row : row + _ROWS_AT_ONCE])
                file.write(np.ascontiguousarray(rows, _FLOAT32).data)


def write_index(path: Path, rows: Sequence[int], width: int) -> None:
    offsets = np.cumsum([0, *rows[:-1]], dtype="<u8") * np.uint64(4 * width)
    with path.open("r+b") as file:
        file.write(_HEADER.pack(MAGIC, VERSION, len(rows), width))
        file.write(np.array(rows, "<u4").tobytes() + offsets.astype("<u8").tobytes())


class FrameFile:
    """Reads frames by number. The index is checked against the file's size before it is loaded."""

    def __init__(self, path: Path) -> None:
        self.path, size = path, path.stat().st_size
        with path.open("rb") as file:
            magic, version, count, self.width = _HEADER.unpack(
                file.read(_HEADER.size).ljust(_HEADER.size, b"\0")
            )
            self._require(magic == MAGIC, "it does not start with OPENVLA_CALIB")
            self._require(version == VERSION, f"it is version {version}, not {VERSION}")
            self._require(0 < self.width <= limits.WIDTH, f"it claims a width of {self.width:,}")
            self._data_start = index_size(count)
            smallest = self._data_start + 4 * self.width * count
            fits = 0 < count <= limits.SAMPLES and smallest <= size
            self._require(fits, f"it claims {count:,} frames, and has {size:,} bytes")
            self.rows = np.fromfile(file, "<u4", count).astype(np.int64)
            self._offsets = np.fromfile(file, "<u8", count)
        self._require(0 < self.rows.min() <= self.rows.max() <= limits.ROWS, "bad row counts")
        ends = np.cumsum(self.rows * self.width * 4)
        expected = self._data_start + int(ends[-1])
        self._require(size == expected, f"it has {size:,} bytes instead of {expected:,}")
        self._require(self._offsets.tolist() == [0, *ends[:-1].tolist()], "bad frame offsets")

    def __getitem__(self, index: int) -> Array:
        offset, shape = int(self._offsets[index]), (int(self.rows[index]), self.width)
        return StoredArray(self.path, self._data_start + offset, _FLOAT32, shape).map()

    def _require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise DamagedDataError(f"{self.path} is damaged: {problem}. Copy or make it again.")
