"""`.npy` files that grow by one sample at a time: a column holds one key of every sample."""

import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array, StoredArray, widened

_HEADER_BYTES = 128  # Reserved, since the shape is known only at the end.


def append_column(path: Path, arrays: Sequence[Array]) -> list[Path]:
    """Returns the files that grew. NumPy has no bfloat16, so that is stored as float32."""
    arrays = [widened(array) for array in arrays]
    with path.open("ab") as file:
        file.write(bytes(max(0, _HEADER_BYTES - file.tell())))
        for array in arrays:
            file.write(array.tobytes())
    with _log(path).open("a", encoding="ascii") as log:
        log.writelines(json.dumps([array.dtype.str, *array.shape]) + "\n" for array in arrays)
    return [path, _log(path)]


def finish_column(path: Path, count: int) -> Array | None:
    """Write the header. If the shapes differ, the file is flat and they are returned."""
    entries = json.loads("[" + ",".join(_log(path).read_text("ascii").splitlines()) + "]")
    if len(entries) != count or len({(entry[0], len(entry)) for entry in entries}) > 1:
        raise CalibError(
            f"Not all samples have the same kind of array for {path.name}. Use format=safetensors."
        )
    shapes = np.array([entry[1:] for entry in entries], np.int64)
    is_regular = bool((shapes == shapes[0]).all())
    shape = (count, *entries[0][1:]) if is_regular else (int(shapes.prod(axis=1).sum()),)
    text = repr({"descr": entries[0][0], "fortran_order": False, "shape": shape})
    size = _HEADER_BYTES - 10
    with path.open("r+b") as file:
        file.write(b"\x93NUMPY\x01\x00" + size.to_bytes(2, "little"))
        file.write(text.ljust(size - 1).encode("ascii") + b"\n")
    return None if is_regular else shapes


def column_reader(path: Path, shapes: Array | None = None) -> Callable[[int], Array]:
    whole = np.load(path, mmap_mode="r")
    dtype, start, row_shape = whole.dtype, whole.offset, whole.shape[1:]
    offsets = None if shapes is None else np.cumsum([0, *shapes.prod(axis=1)]).tolist()

    def read(index: int) -> Array:
        shape = row_shape if shapes is None else tuple(shapes[index].tolist())
        before = index * math.prod(shape) if offsets is None else offsets[index]
        return StoredArray(path, start + before * dtype.itemsize, dtype, shape).map()

    return read


def _log(path: Path) -> Path:
    return path.with_name(f".{path.name}.shapes")
