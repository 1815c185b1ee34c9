"""Reads RLDS shards, which are TFRecord or ArrayRecord files."""

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c

from calib.base import limits
from calib.base.errors import DamagedDataError, import_extra
from calib.contracts.damage import parsing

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
