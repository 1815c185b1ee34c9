"""The parquet files: which one holds an episode, and that episode's columns."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.plugins.datasets.lerobot.metadata import Metadata


class Rows:
    def __init__(self, metadata: Metadata) -> None:
        self._source, self._is_shared = metadata.source, metadata.is_v3
        self._episodes_in: dict[str, frozenset[int]] = {}
        self._recent: Recent[pa.Table] = Recent(4)

    @cached_property
    def _files(self) -> list[str]:
        return [name for name in self._source.walk("data") if name.endswith(".parquet")]

    def locate(self, episode: int, named: str | None) -> str | None:
        """One converter names the file before the right one, so the next are tried first."""
        if not self._is_shared or (named and episode in self._contents(named)):
            return named
        for name in sorted(self._files, key=lambda name: name < (named or "")):
            with suppress(DamagedDataError):  # Its own episodes report that.
                if episode in self._contents(name):
                    return name
        return None

    def read(self, episode: int, name: str, columns: Sequence[str]) -> pa.Table:
        """Those of the columns that the file has, with the rows in order."""
        path = self._source.path(name)
        with pq.ParquetFile(path) as file:
            known = file.schema_arrow.names
            wanted = [
                c for c in dict.fromkeys([*columns, "episode_index", "frame_index"]) if c in known
            ]
            groups = [g for g in range(file.num_row_groups) if self._may_hold(file, g, episode)]
            table = self._recent.get(
                (name, *groups, *wanted), lambda: file.read_row_groups(groups, wanted)
            )
        if self._is_shared:
            table = table.filter(column(table, "episode_index").ravel() == episode)
        if "frame_index" in known:
            order = np.argsort(column(table, "frame_index").ravel(), kind="stable")
            table = table if (order == np.arange(len(order))).all() else table.take(order)
        return table

    def _may_hold(self, file: pq.ParquetFile, group: int, episode: int) -> bool:
        paths = [file.schema.column(leaf).path for leaf in range(len(file.schema))]
        if not self._is_shared or "episode_index" not in paths:
            return True
        bounds = file.metadata.row_group(group).column(paths.index("episode_index")).statistics
        return not (bounds and bounds.has_min_max) or bool(bounds.min <= episode <= bounds.max)

    def _contents(self, name: str) -> frozenset[int]:
        if name not in self._episodes_in:
            try:
                table = pq.ParquetFile(self._source.path(name)).read(["episode_index"])
                numbers = np.unique(column(table, "episode_index")).tolist()
            except (OSError, ValueError, KeyError) as error:
                raise DamagedDataError(f"{name} is not a readable table ({error}).") from None
            self._episodes_in[name] = frozenset(numbers)
        return self._episodes_in[name]


def column(table: pa.Table, key: str) -> Array:
    """[rows, n], whether the values are stored as scalars, lists or lists of lists."""
    if key not in table.column_names:
        raise DamagedDataError(f"the column {key} is missing.")
    values = table[key].combine_chunks()
    values = values.storage if isinstance(values, pa.ExtensionArray) else values
    while not values.null_count and hasattr(values.type, "value_type"):
        if len(pc.unique(pc.list_value_length(values))) > 1:
            raise DamagedDataError(f"the rows of {key} differ in length.")
        values = values.flatten()
    if values.null_count:
        raise DamagedDataError(f"{key} has empty values.")
    flat: Array = values.to_numpy(zero_copy_only=False, writable=True)
    return flat.reshape(len(table), -1 if len(table) else 1)
