"""Arrays that lie in a file at a known offset, and the safetensors index of such arrays."""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import parse_object

Array = NDArray[Any]
BFLOAT16 = np.dtype([("bfloat16", "<u2")])
"""NumPy has no bfloat16, and ml_dtypes takes most of a second to import. This only carries the
bits, which are the upper half of a float32: use `widened` to compute with them."""
_SAFETENSORS_TYPES: dict[str, Any] = {
    **{f"{kind.upper()}{8 * size}": f"<{kind}{size}" for kind in "iu" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": f"<f{size}" for size in (2, 4, 8)},
    "BF16": BFLOAT16,
    "BOOL": "?",
    "C64": "<c8",
}
_NARROW_FLOATS = re.compile(r"F[468](_\w+)?")


@dataclass(frozen=True)
class StoredArray:
    path: Path
    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(self) -> Array:
        """A read-only view, whose pages leave the process when it is dropped."""
        self.check()
        if not self.nbytes:
            return np.empty(self.shape, self.dtype)
        with self.path.open("rb", buffering=0) as file:  # Given a path, NumPy would resolve it.
            data = np.memmap(file, np.uint8, "r", self.offset, (self.nbytes,))
        return np.asarray(data).view(self.dtype).reshape(self.shape)

    def read(self) -> Array:
        """A writable copy."""
        self.check()
        data = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        return data.view(self.dtype).reshape(self.shape)

    def check(self) -> None:
        end, size = self.offset + self.nbytes, self.path.stat().st_size
        if end > size or min((self.offset, *self.shape)) < 0:
            raise DamagedDataError(
                f"{self.path} is cut off: it has {size:,} bytes and needs {end:,}. "
                "Copy or download it again."
            )


@dataclass(frozen=True)
class ComputedArray(StoredArray):
    """An array that is computed from a file, such as a matrix with LoRA merged into it."""

    compute: Callable[[], Array]

    def map(self) -> Array:
        return self.compute()

    def read(self) -> Array:
        return np.array(self.compute())


@dataclass(frozen=True)
class ForeignArray(StoredArray):
    """An array of a type that NumPy lacks, such as fp8. It can be listed, but not read."""

    kind: str
    size: int

    @property
    def nbytes(self) -> int:
        return self.size

    def check(self) -> NoReturn:
        raise CalibError(
            f"{self.path} is quantized already: it holds tensors of type {self.kind}. "
            "Use the file that it was made from."
        )


def widened(array: Array) -> Array:
    """Convert bfloat16 to float32, which is exact. Any other type is returned as it is."""
    if array.dtype != BFLOAT16:
        return array
    return np.asarray(np.left_shift(array["bfloat16"], 16, dtype=np.uint32)).view(np.float32)


def type_name(array: Array) -> str:
    return "bfloat16" if array.dtype == BFLOAT16 else array.dtype.name


def index_safetensors(path: Path) -> dict[str, StoredArray]:
    """Where each tensor lies. The safetensors library offers only copies, or torch for bfloat16."""
    try:
        with path.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            limits.require_within(length, limits.DOCUMENT_BYTES, f"The header size of {path}")
            header = parse_object(file.read(length), f"The header of {path}")
        header.pop("__metadata__", None)
        arrays = {name: _locate(path, 8 + length, entry) for name, entry in header.items()}
    except (struct.error, KeyError, TypeError, ValueError, OverflowError) as error:
        raise DamagedDataError(
            f"{path} is not a safetensors file ({error!r}). Copy or download it again."
        ) from None
    if arrays:
        StoredArray.check(max(arrays.values(), key=lambda array: array.offset + array.nbytes))
    return arrays


def _locate(path: Path, data_start: int, entry: dict[str, Any]) -> StoredArray:
    start, end = map(int, entry["data_offsets"])
    offset, kind, shape = data_start + start, entry["dtype"], tuple(map(int, entry["shape"]))
    if _NARROW_FLOATS.fullmatch(kind):
        return ForeignArray(path, offset, np.dtype(np.uint8), shape, kind, end - start)
    array = StoredArray(path, offset, np.dtype(_SAFETENSORS_TYPES[kind]), shape)
    if start < 0 or array.nbytes != end - start:
        raise ValueError("a tensor's shape does not match its size")
    return array
