"""Hashes of content. None depends on a path or a time, so they agree between machines."""

import hashlib
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import xxhash

WHOLE_BYTES = 2**28
"""`fingerprint_files` hashes up to this much whole. Of more, it hashes only samples."""
_SAMPLE_BYTES = 4096
_SAMPLES_PER_FILE = 8


def fingerprint(*values: Any) -> str:
    """A hash of JSON-like values and byte strings."""
    text = json.dumps(values, sort_keys=True, default=xxhash.xxh3_128_hexdigest)
    return xxhash.xxh3_128_hexdigest(text.encode())


def checksum(path: Path) -> str:
    """XXH3-128 of a whole file, as `xxh128sum` prints it."""
    with path.open("rb", buffering=0) as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()


def sampled_checksum(path: Path, spans: Iterable[tuple[int, int]]) -> str:
    """A hash of a file's size and of its bytes at each (offset, length)."""
    with path.open("rb", buffering=0) as file:
        digest = xxhash.xxh3_128(str(os.fstat(file.fileno()).st_size).encode())
        for offset, length in spans:
            file.seek(offset)
            digest.update(file.read(length))
    return digest.hexdigest()


def spread(start: int, length: int, count: int = _SAMPLES_PER_FILE) -> list[tuple[int, int]]:
    """Spans that sample a stretch of bytes from its first to its last."""
    if length <= count * _SAMPLE_BYTES:
        return [(start, length)]
    room = length - _SAMPLE_BYTES
    return [(start + room * index // (count - 1), _SAMPLE_BYTES) for index in range(count)]


def fingerprint_files(paths: Sequence[Path]) -> str:
    """A hash that tells a dataset from others quickly, whatever its size.

    It can miss an edit, so a result that is reused must also be keyed by `fingerprint_contents`.
    """
    sizes = [path.stat().st_size for path in paths]
    if sum(sizes) <= WHOLE_BYTES:
        return fingerprint([checksum(path) for path in paths])
    return fingerprint(
        [sampled_checksum(path, spread(0, size)) for path, size in zip(paths, sizes, strict=True)]
    )
