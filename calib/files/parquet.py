"""Writes the plainest Parquet: a row group for each row, with one checksummed page for each column.

A robot records with this, since pyarrow would be almost half of its install. The numbers are those
of the format's own parquet.thrift.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

MAGIC = b"PAR1"
_DATA_PAGE = _PLAIN = _UNCOMPRESSED = 0
_OPTIONAL, _REPEATED = 1, 2
_RUN_LENGTHS = _LIST = 3


class Kind(IntEnum):
    FLOAT = 4
    DOUBLE = 5
    BYTES = 6


class Page(NamedTuple):
    data: bytes
    values: int


@dataclass(frozen=True)
class Column:
    name: str
    kind: Kind
    depth: int = 0
    """In how many nested lists its values lie."""

    def page(self, value: Any) -> Page:
        """One row's value: None, bytes, or numbers with `depth` axes of which none is empty."""
        if value is None:
            data, repeats = b"", np.zeros((), int)
        elif self.kind == Kind.BYTES:
            data, repeats = _with_length(value), np.zeros((), int)
        else:
            numbers = np.asarray(value, "<f4" if self.kind == Kind.FLOAT else "<f8")
            data, repeats = numbers.tobytes(), np.zeros(numbers.shape, int)
            for axis in range(self.depth):  # A value's level is the innermost list that it extends.
                np.moveaxis(repeats, axis, 0)[1:] = axis + 1
        defined = [0 if value is None else 1 + 2 * self.depth] * repeats.size
        body = (_levels(repeats.ravel().tolist()) if self.depth else b"") + _levels(defined) + data
        checksum = int(np.uint32(zlib.crc32(body)).view(np.int32))
        about = _struct({1: repeats.size, 2: _PLAIN, 3: _RUN_LENGTHS, 4: _RUN_LENGTHS})
        header = _struct({1: _DATA_PAGE, 2: len(body), 3: len(body), 4: checksum, 5: about})
        return Page(header + body, repeats.size)

    @property
    def path(self) -> list[str]:
        return [self.name, *["list", "element"] * self.depth]

    def schema(self) -> list[bytes]:
        *groups, leaf = self.path
        roles: list[dict[int, Any]] = [{3: _OPTIONAL, 6: _LIST}, {3: _REPEATED}] * self.depth
        lists = (_struct(role | {4: name, 5: 1}) for name, role in zip(groups, roles, strict=True))
        return [*lists, _struct({1: int(self.kind), 3: _OPTIONAL, 4: leaf})]


class Index:
    """The footer of a file that holds `MAGIC`, and then each row's pages in their order."""

    def __init__(self, columns: Sequence[Column], metadata: Mapping[str, str]) -> None:
        self._columns, self._metadata, self._end = columns, metadata, len(MAGIC)
        self._rows: list[bytes] = []

    def add(self, pages: Sequence[Page]) -> None:
        chunks, start = [], self._end
        for column, page in zip(self._columns, pages, strict=True):
            size, place = _Long(len(page.data)), _Long(self._end)
            form = {1: int(column.kind), 2: [_PLAIN, _RUN_LENGTHS], 3: column.path}
            extent = {4: _UNCOMPRESSED, 5: _Long(page.values), 6: size, 7: size, 9: place}
            chunks.append(_struct({2: place, 3: _struct(form | extent)}))
            self._end += size
        self._rows.append(_struct({1: chunks, 2: _Long(self._end - start), 3: _Long(1)}))

    def footer(self) -> bytes:
        root = _struct({4: "schema", 5: len(self._columns)})
        schema = [root, *(element for column in self._columns for element in column.schema())]
        pairs = [_struct({1: key, 2: value}) for key, value in self._metadata.items()]
        about = _struct({1: 1, 2: schema, 3: _Long(len(self._rows)), 4: self._rows, 5: pairs})
        return about + struct.pack("<I", len(about)) + MAGIC


def _levels(levels: Sequence[int]) -> bytes:
    runs = ((len(list(run)), level) for level, run in groupby(levels))
    return _with_length(b"".join(_varint(count << 1) + bytes([level]) for count, level in runs))


def _with_length(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


class _Long(int):
    """Thrift's i64. Any other int is its i32."""


_THRIFT_TYPES = {int: 5, _Long: 6, str: 8, list: 9, bytes: 12}


def _struct(fields: Mapping[int, Any]) -> bytes:
    """Fields by their ids, in Thrift's compact protocol. Bytes are a struct that this has made."""
    parts, last = [], 0
    for number, value in sorted(fields.items()):
        parts += [bytes([(number - last) << 4 | _THRIFT_TYPES[type(value)]]), _encoded(value)]
        last = number
    return b"".join([*parts, b"\0"])


def _encoded(value: int | str | list[Any] | bytes) -> bytes:
    if isinstance(value, int):
        return _varint(value << 1 ^ value >> 63)
    if isinstance(value, str):
        return _varint(len(text := value.encode())) + text
    if isinstance(value, list):
        head = bytes([min(len(value), 15) << 4 | _THRIFT_TYPES[type(value[0])]])
        return b"".join([head, _varint(len(value)) * (len(value) >= 15), *map(_encoded, value)])
    return value


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
