"""Parquet files and their columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calib.base.errors import DamagedDataError, first_line
from calib.contracts.checks import parsing
from calib.files.arrays import Array

UNFINISHED = "A recording that was stopped before finalize(), or a partial copy, leaves it so."


def open_table(path: Path) -> pq.ParquetFile:
    str(path).encode()  # A name that is not UTF-8 fails here, since pyarrow would not say why.
    return pq.ParquetFile(path)


@contextmanager
def readable(name: str) -> Iterator[None]:
    """Turn pyarrow's errors into damage that names the file. The system's own errors pass."""
    try:
        yield
    except (OSError, UnicodeDecodeError, pa.ArrowException) as error:
        if getattr(error, "errno", None) or isinstance(error, MemoryError):
            raise
        reason = first_line(error)
        if "footer" in reason or "0 bytes" in reason:
            raise DamagedDataError(f"{name} is cut off: it has no footer. {UNFINISHED}") from None
        raise DamagedDataError(f"{name} is not a readable parquet file: {reason}") from None


def column(table: pa.Table, key: str) -> Array:
    """A column as [rows, n], whether it is stored as scalars, lists or lists of lists."""
    if key not in table.column_names:
        raise DamagedDataError(f"the column {key} is missing.")
    with parsing(f"the column {key}"):
        values = table[key].combine_chunks()
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        values = values.dictionary_decode() if isinstance(values, pa.DictionaryArray) else values
        while not values.null_count and hasattr(values.type, "value_type"):
            if len(pc.unique(pc.list_value_length(values))) > 1:
                raise DamagedDataError(f"the rows of {key} differ in length.")
            values = values.flatten()
        if values.null_count:
            raise DamagedDataError(f"{key} has empty values.")
        flat: Array = values.to_numpy(zero_copy_only=False, writable=True)
        flat = flat if flat.dtype.kind in "biuf" else flat.astype(np.float64)
        return flat.reshape(len(table), -1 if len(table) else 1)


def scalars(table: pa.Table, key: str) -> Array:
    values = column(table, key)
    if values.shape[1] != 1:
        raise DamagedDataError(f"{key} has {values.shape[1]} values a row, and should have one.")
    return values[:, 0]


def whole_numbers(table: pa.Table, key: str) -> Array:
    values = scalars(table, key)
    if values.dtype.kind == "f" and not (np.isfinite(values) & (values == values.round())).all():
        raise DamagedDataError(f"{key} has values that are not whole numbers.")
    return values.astype(np.int64)


def holds_text(table: pa.Table, key: str) -> bool:
    kind = table.schema.field(key).type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))
