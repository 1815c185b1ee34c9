"""The original script's files, and one more `.npy` for each other array of a sample.

The `.bin` is an `OPENVLA_CALIB` file of version 2, whose layout never changes.
"""

import shutil
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.format import Format, Place, Reader
from calib.contracts.sample import Sample
from calib.files.arrays import Array, StoredArray, widened
from calib.files.documents import read_json
from calib.plugins.formats.columns import (
    HEADER_BYTES,
    append_column,
    column_reader,
    finish_column,
    log_shapes,
    logged_shapes,
)
from calib.sets.metadata import Lengths

if TYPE_CHECKING:
    import pyarrow as pa

_ORIGINAL_FILES = {"targets": "_targets.npy", "actions": "_oft_targets.npy"}
_HSIC_ACTIONS = "_oft_gt.npy"
_SHAPES = "_shapes.npz"
MAGIC = b"OPENVLA_CALIB\0\0\0"
VERSION = 2
_HEADER = struct.Struct("<16sIII20x")
_FLOAT32 = np.dtype("<f4")
_ROWS_AT_ONCE = 64  # Few enough to be widened and written while they are in the cache.


class Bin(Format):
    label = "openvla_oft_calibration"
    version = VERSION
    holds = ("embeddings", "targets")
    widens = True

    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> Iterator[Path]:
        for key in {key for sample in samples for key in sample}:
            arrays = [sample[key] for sample in samples if key in sample]
            if key == "inputs_embeds":
                append_frames(place.file(".bin"), place.count, arrays)
                yield from (place.file(".bin"), log_shapes(place.file(".bin"), arrays))
            else:
                yield from append_column(_column(place, key), arrays)

    def header_size(self, place: Place, path: Path) -> int:
        return {".bin": index_size(place.count), ".npy": HEADER_BYTES}.get(path.suffix, 0)

    def finish(self, place: Place, frames: "pa.Table", metadata: Mapping[str, Any]) -> Any:
        keys = {suffix: key for key, suffix in _ORIGINAL_FILES.items()}
        shapes = {}
        for path in sorted(place.folder.glob("[!.]*.npy")):
            suffix = path.name.removeprefix(place.name)
            shapes[keys.get(suffix, suffix[1:-4])] = finish_column(path, place.count)
        if ragged := {key: value for key, value in shapes.items() if value is not None}:
            np.savez(place.file(_SHAPES), allow_pickle=False, **ragged)
        if "actions" in shapes:
            shutil.copyfile(_column(place, "actions"), place.file(_HSIC_ACTIONS))
        if embeddings := place.file(".bin").exists():
            _, rows, widths = zip(*logged_shapes(place.file(".bin")), strict=True)
            if len(rows) != place.count or len(set(widths)) > 1:
                raise CalibError("Not all samples have rows of one width. Use format=safetensors.")
            write_index(place.file(".bin"), rows, widths[0])
        return {"embeddings": embeddings, "arrays": list(shapes), "ragged": list(ragged)}

    def reader(self, place: Place, storage: Any) -> Reader:
        shapes = {}
        if storage["ragged"]:
            with place.file(_SHAPES).open("rb") as file, np.load(file) as archive:
                shapes = {key: archive[key] for key in storage["ragged"]}
        readers = (
            {"inputs_embeds": FrameFile(place.file(".bin")).__getitem__}
            if storage["embeddings"]
            else {}
        )
        columns = {
            k: column_reader(_column(place, k), place.count, shapes.get(k))
            for k in storage["arrays"]
        }
        return lambda index: {key: read(index) for key, read in (readers | columns).items()}

    def claims(self, name: str) -> list[str]:
        return [name + suffix for suffix in (".bin", _HSIC_ACTIONS, *_ORIGINAL_FILES.values())]

    def adopt(self, path: Path) -> tuple[Place, dict[str, Any]] | None:
        """A `.bin` from the original script, with whichever of its three companions are there."""
        found = [
            file
            for file in (path if path.is_dir() else path.parent).glob("[!.]*.bin")
            if path.is_dir() or path.name in (f"{file.stem}.json", *self.claims(file.stem))
        ]
        if len(found) != 1 or not (found[0] == path or _has_magic(found[0])):
            return None
        index = FrameFile(found[0])
        place = Place(found[0].parent, found[0].stem, len(index.rows))
        arrays = [key for key in _ORIGINAL_FILES if _column(place, key).is_file()]
        files = [found[0], *(_column(place, key) for key in arrays)]
        for file in files[1:]:
            _require_rows(file, place.count)
        summary = read_json(place.file(".json")) if place.file(".json").is_file() else {}
        rows = index.rows.tolist()
        storage = {"embeddings": True, "arrays": arrays, "ragged": [], "rows": rows}
        return place, {
            "format": self.label,
            "version": self.version,
            "num_frames": place.count,
            "hidden_dim": index.width,
            **{key: summary.get(key) for key in ("dataset", "model", "num_episodes")},
            "sequence_length_stats": Lengths.of(rows).as_dict(),
            "set": {"content": "embeddings", "storage": storage},
            "files": {file.name: {"size": file.stat().st_size} for file in files},
        }


def _column(place: Place, key: str) -> Path:
    return place.file(_ORIGINAL_FILES.get(key, f"_{key}.npy"))


def _has_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def _require_rows(path: Path, count: int) -> None:
    try:
        column_reader(path, count)
    except DamagedDataError as error:
        raise DamagedDataError(f"{error} Or remove it, to use the embeddings alone.") from None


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
