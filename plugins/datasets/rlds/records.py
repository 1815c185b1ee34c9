"""Reads the records of TFRecord and ArrayRecord shards, and decodes the episode in each."""

import math
import struct
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, repeat
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from calib.base import limits
from calib.base.errors import DamagedDataError, import_extra
from calib.contracts.checks import parsing
from calib.files.arrays import BFLOAT16, Array, widened
from calib.plugins.datasets.images import decode_image, decode_rgb_as_tensorflow
from calib.plugins.datasets.rlds.metadata import StepFeature

_HEADER = struct.Struct("<QI")
_FOOTER = struct.Struct("<I")


def masked_crc(data: bytes) -> int:
    crc: int = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def frame(payload: bytes) -> bytes:
    """A payload as a TFRecord."""
    header = _HEADER.pack(len(payload), masked_crc(struct.pack("<Q", len(payload))))
    return header + payload + _FOOTER.pack(masked_crc(payload))


class TFRecords:
    """A record's position is its byte offset."""

    def __init__(self, path: Path) -> None:
        self.path, self._size = path, path.stat().st_size

    def positions(self) -> Iterator[int]:
        offset = 0
        while offset < self._size:
            following = offset + _HEADER.size + self._length(offset) + _FOOTER.size
            yield offset
            offset = following

    def read(self, position: int) -> bytes:
        length = self._length(position)
        with self.path.open("rb") as file:
            file.seek(position + _HEADER.size)
            payload, footer = file.read(length), file.read(_FOOTER.size)
        if footer != _FOOTER.pack(masked_crc(payload)):
            raise DamagedDataError("the record does not match its checksum.")
        return payload

    def _length(self, offset: int) -> int:
        with self.path.open("rb", buffering=0) as file:
            file.seek(offset)
            header = file.read(_HEADER.size)
        length, crc = _HEADER.unpack(header.ljust(_HEADER.size, b"\0"))
        if len(header) == _HEADER.size and crc != masked_crc(header[:8]):
            raise DamagedDataError(f"the record header at byte {offset:,} fails its checksum.")
        limits.require_within(length, limits.RECORD_BYTES, "The record's size")
        if offset + _HEADER.size + length + _FOOTER.size > self._size:
            raise DamagedDataError(f"the shard is cut off (truncated) at {self._size:,} bytes.")
        return int(length)


class ArrayRecords:
    """A record's position is its number. The library checks the container's own checksums."""

    def __init__(self, path: Path) -> None:
        module = import_extra(
            "array_record.python.array_record_module", "array-record", "Reading ArrayRecord shards"
        )
        self._reader = module.ArrayRecordReader(str(path), "readahead_buffer_size:0")

    def positions(self) -> Iterator[int]:
        if not self._reader.ok():
            raise DamagedDataError("the shard is cut off, or is not an ArrayRecord file.")
        yield from range(self._reader.num_records())

    def read(self, position: int) -> bytes:
        with parsing("the ArrayRecord shard"):
            return bytes(self._reader.read([position])[0])


CONTAINERS: dict[str, type[TFRecords | ArrayRecords]] = {
    "tfrecord": TFRecords,
    "array_record": ArrayRecords,
}


class Example:
    """One episode's `tf.train.Example`, which is decoded a key at a time."""

    def __init__(self, payload: bytes, features: Mapping[str, StepFeature]) -> None:
        from tensorflow_datasets.proto import tf_example_pb2

        try:
            self._message = tf_example_pb2.Example.FromString(payload)
        except DecodeError:
            raise DamagedDataError("the record is not a tf.train.Example.") from None
        self._features = features
        self.length = self._count_steps()

    def values(self, key: str) -> Sequence[Any] | Array:
        """A key's value at each step: one array if its shape is fixed, and a list if not."""
        feature = self._features[key]
        with parsing(f"steps/{key}"):
            if not feature.is_ragged:
                return self._decode(key, feature, self.length)
            ends = np.cumsum([0, *self._per_step(f"{key}/ragged_row_lengths_0")]).tolist()
            flat = self._decode(f"{key}/ragged_flat_values", feature, ends[-1])
            return [flat[start:end] for start, end in pairwise(ends)]

    def pictures(self, key: str, steps: Sequence[int]) -> list[Array]:
        if self._features[key].kind == "tensor":
            values = self.values(key)
            return [values[step] for step in steps]
        files = self._per_step(key)
        with parsing(f"steps/{key}"):
            return [decode_rgb_as_tensorflow(files[step]) for step in steps]

    def _count_steps(self) -> int:
        counts = {
            len(self._stored(key))
            for key, feature in self._features.items()
            if not feature.is_ragged and (feature.kind == "image" or key == "is_first")
        }
        for key, feature in self._features.items():
            if not counts and not feature.is_ragged and not feature.shape:
                counts.add(len(self._stored(key)))
        if len(counts) != 1:
            raise DamagedDataError(f"its keys disagree on the number of steps: {sorted(counts)}.")
        limits.require_within(min(counts), limits.EPISODE_STEPS, "The number of steps")
        return counts.pop()

    def _stored(self, key: str) -> Sequence[Any]:
        stored = self._message.features.feature.get(f"steps/{key}")
        if stored is None:
            raise DamagedDataError(f"the record lacks steps/{key}, which features.json lists.")
        kind = stored.WhichOneof("kind")
        return getattr(stored, kind).value if kind else ()

    def _per_step(self, key: str) -> Sequence[Any]:
        return _counted(self._stored(key), self.length, key)

    def _decode(self, key: str, feature: StepFeature, count: int) -> Sequence[Any] | Array:
        if feature.kind == "text":
            return [_text(text, key) for text in _counted(self._stored(key), count, key)]
        if feature.kind == "image":
            return [_image(file, feature) for file in _counted(self._stored(key), count, key)]
        dtype = BFLOAT16 if feature.dtype == "bfloat16" else _numeric(feature.dtype)
        if feature.encoding == "none":
            wire = np.float32 if "float" in feature.dtype else np.int64
            stored = self._stored(key)
            if -1 not in feature.shape and len(stored) != count * math.prod(feature.shape):
                raise DamagedDataError(
                    f"steps/{key} has {len(stored)} values for {count} steps, and features.json "
                    f"gives it the shape {list(feature.shape)}."
                )
            flat = np.fromiter(stored, wire, len(stored))
            return (flat if dtype == BFLOAT16 else flat.astype(dtype)).reshape(
                count, *feature.shape
            )
        shapes: Any = repeat(feature.shape)
        if feature.shape.count(-1) > 1:
            shapes = np.reshape(list(self._stored(f"{key}/shape")), (count, len(feature.shape)))
            key = f"{key}/value"
        buffers = _counted(self._stored(key), count, key)
        buffers = _inflate(buffers) if feature.encoding == "zlib" else buffers
        arrays = [
            widened(np.frombuffer(b, dtype)).reshape(s)
            for b, s in zip(buffers, shapes, strict=False)
        ]
        return arrays if -1 in feature.shape else np.array(arrays)


def _counted(values: Sequence[Any], count: int, key: str) -> Sequence[Any]:
    if len(values) != count:
        raise DamagedDataError(f"steps/{key} has {len(values)} values instead of {count}.")
    return values


def _text(stored: bytes, key: str) -> str:
    try:
        return stored.decode()
    except UnicodeDecodeError:
        raise DamagedDataError(f"steps/{key} is not valid UTF-8: {stored[:60]!r}.") from None


def _numeric(name: str) -> np.dtype[Any]:
    if not name.isalnum() or np.dtype(name).kind not in "biuf":
        raise DamagedDataError(f"features.json names the type '{name}', which is not a number.")
    return np.dtype(name)


def _image(file: bytes, feature: StepFeature) -> Array:
    if feature.dtype == "float32":  # Stored as an RGBA PNG whose four bytes are the float.
        return decode_image(file).view("<f4")
    if feature.dtype == "uint8" and feature.shape[-1:] == (3,):
        return decode_rgb_as_tensorflow(file)
    return np.atleast_3d(decode_image(file)).astype(_numeric(feature.dtype))


def _inflate(buffers: Sequence[bytes]) -> list[bytes]:
    """Decompress a key's steps. The size limit is on their sum, since all are held at once."""
    inflated, room = [], limits.DECOMPRESSED_BYTES
    for buffer in buffers:
        stream = zlib.decompressobj()
        try:
            inflated.append(stream.decompress(buffer, room + 1))
        except zlib.error as error:
            raise DamagedDataError(f"a zlib tensor is damaged ({error}).") from None
        room -= len(inflated[-1])
        limits.require_within(
            limits.DECOMPRESSED_BYTES - room, limits.DECOMPRESSED_BYTES, "The decompressed size"
        )
        if not stream.eof:
            raise DamagedDataError("a zlib tensor is cut off.")
    return inflated
