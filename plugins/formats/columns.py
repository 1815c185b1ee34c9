"""`.npy` files that grow by one sample at a time: a column holds one key of every sample."""

import io
import json
import math
from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from calib.base.errors import CalibError, DamagedDataError
from calib.files.arrays import Array, StoredArray, widened

HEADER_BYTES = 128  # Reserved, since the shape is known only at the end.
_BUFFER_BYTES = 2**21  # Many small writes would take the GIL from the decoding thread.


def append_column(path: Path, arrays: Sequence[Array]) -> list[Path]:
    """Append the arrays, and return the files that grew. bfloat16 is stored as float32."""
    arrays = [a.astype(a.dtype.newbyteorder("<"), copy=False) for a in map(widened, arrays)]
    with path.open("ab", buffering=_BUFFER_BYTES) as file:
        file.write(bytes(max(0, HEADER_BYTES - file.tell())))
        for array in arrays:
            file.write(array.tobytes())
    return [path, log_shapes(path, arrays)]


def log_shapes(path: Path, arrays: Sequence[Array]) -> Path:
    """Note the type and shape of what a file gained, in a scratch file that is returned."""
    with _log(path).open("a", encoding="ascii") as log:
        for (dtype, shape), run in groupby(arrays, lambda array: (array.dtype, array.shape)):
            log.write(f"{json.dumps([dtype.str, *shape])}\n" * len(list(run)))
    return _log(path)


def logged_shapes(path: Path) -> list[list[Any]]:
    """For each array, its type and then its dimensions."""
    return list(json.loads("[" + ",".join(_log(path).read_text("ascii").splitlines()) + "]"))


def finish_column(path: Path, count: int) -> Array | None:
    """Write the header. If the shapes differ, the file is flat and they are returned."""
    entries = logged_shapes(path)
    if len(entries) != count or len({(entry[0], len(entry)) for entry in entries}) > 1:
        raise CalibError(
            f"Not all samples have the same kind of array for {path.name}. Use format=safetensors."
        )
    shapes = np.array([entry[1:] for entry in entries], np.int64)
    is_regular = bool((shapes == shapes[0]).all())
    shape = (count, *entries[0][1:]) if is_regular else (int(shapes.prod(axis=1).sum()),)
    header = io.BytesIO()
    npy.write_array_header_1_0(
        header, {"descr": entries[0][0], "fortran_order": False, "shape": shape}
    )
    if header.tell() != HEADER_BYTES:
        raise CalibError(f"The arrays for {path.name} have too many axes. Use format=safetensors.")
    with path.open("r+b") as file:
        file.write(header.getvalue())
    return None if is_regular else shapes


def column_reader(path: Path, count: int, shapes: Array | None = None) -> Callable[[int], Array]:
    """Refuses a header that does not describe the whole file, with `count` samples."""
    try:
        whole = np.load(path, mmap_mode="r")
    except OSError:
        raise
    except Exception as error:  # NumPy hands the header to Python's own parser.
        raise DamagedDataError(f"{path} has a damaged header ({error!r}). Restore it.") from None
    dtype, start, row_shape = whole.dtype, whole.offset, whole.shape[1:]
    offsets = None if shapes is None else np.cumsum([0, *shapes.prod(axis=1)]).tolist()
    expected = (count, *row_shape) if offsets is None else (offsets[-1],)
    is_plain = dtype.kind in "biufc" and dtype.byteorder != ">" and whole.flags.c_contiguous
    if not is_plain or whole.shape != expected or start + whole.nbytes != path.stat().st_size:
        raise DamagedDataError(
            f"{path} does not hold one row for each of the {count} frames beside it. Restore it."
        )

    def read(index: int) -> Array:
        shape = row_shape if shapes is None else tuple(shapes[index].tolist())
        before = index * math.prod(shape) if offsets is None else offsets[index]
        return StoredArray(path, start + before * dtype.itemsize, dtype, shape).map()

    return read


def _log(path: Path) -> Path:
    return path.with_name(f".{path.name}.shapes")
