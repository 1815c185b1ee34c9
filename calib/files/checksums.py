"""Checksums of every byte of large files. They are remembered, so that a rerun reads nothing."""

import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from calib.files.arrays import index_safetensors
from calib.files.cache import cached, file_stamp
from calib.files.fingerprints import checksum, fingerprint, sampled_checksum, spread

_WORTH_REMEMBERING = 2**22  # bytes
_CLOCK_TICK = 2.0  # seconds, on the coarsest file systems


def remembered_checksum(path: Path) -> str:
    """XXH3-128 of a whole file, which is read again only if its size or its times have changed."""
    path = path.resolve()
    status = path.stat()
    # A second write within the same tick of the clock would leave the file's times as they are.
    is_fresh = abs(time.time() - status.st_ctime) < _CLOCK_TICK
    if is_fresh or status.st_size < _WORTH_REMEMBERING:
        return checksum(path)
    key = str(path), status.st_ino
    return cached("checksums", key, str, partial(checksum, path), file_stamp([path]))


def fingerprint_contents(paths: Iterable[Path]) -> str:
    """A hash of every byte of these files, in this order."""
    return fingerprint([remembered_checksum(path) for path in paths])


def checksum_of_samples(path: Path) -> str:
    """The sampled checksum that calib 1.1 and earlier stored for a large file of weights."""
    arrays = index_safetensors(path).values() if path.name.endswith(".safetensors") else ()
    if not arrays:
        return sampled_checksum(path, spread(0, path.stat().st_size, 256))
    spans = [(0, min(array.offset for array in arrays))]
    for array in arrays:
        spans += spread(array.offset, array.nbytes, 3)
    return sampled_checksum(path, spans)
