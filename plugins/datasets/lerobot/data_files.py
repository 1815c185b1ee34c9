"""Finds the parquet file that holds an episode, and reads that episode's columns."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.plugins.datasets.lerobot.metadata import MetaFolder
from calib.plugins.datasets.lerobot.tables import open_table, readable, whole_numbers

_LABELS = ("episode_index", "frame_index", "task_index", "timestamp")
"""These columns are read once for a whole file, so that indexing takes linear time."""


class _DataFile:
    def __init__(self, meta: MetaFolder, name: str) -> None:
        self._meta, self.name = meta, name
        with readable(name):
            self._file = open_table(meta.source.path(name))
            self.columns: list[str] = self._file.schema_arrow.names
            self._labels = self._read([key for key in _LABELS if key in self.columns])
        footer = self._file.metadata
        sizes = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        self._group_starts = np.cumsum([0, *sizes])
        self._recent: Recent[pa.Table] = Recent(4)

    @cached_property
    def episodes(self) -> dict[int, Array]:
        """The rows of each episode in a file that many share."""
        numbers = self._episode_numbers()
        order = np.argsort(numbers, kind="stable")
        distinct, starts = np.unique(numbers[order], return_index=True)
        return dict(zip(distinct.tolist(), np.split(order, starts[1:]), strict=False))

    def _episode_numbers(self) -> Array:
        if "episode_index" in self.columns or "index" not in self.columns:
            return whole_numbers(self._labels, "episode_index")
        listed = self._meta.listing.rows
        starts = [row.get("dataset_from_index") for row in listed.values()]
        if None in starts or not starts or (np.diff(np.array(starts)) < 0).any():
            raise DamagedDataError("the column episode_index is missing.")
        with readable(self.name):
            places = whole_numbers(self._read(["index"]), "index")
        return np.array([-1, *listed])[np.searchsorted(np.array(starts), places, side="right")]

    def read(self, episode: int, columns: Sequence[str]) -> pa.Table:
        rows = self.episodes[episode] if self._meta.info.is_v3 else self._all_rows(episode)
        if "frame_index" in self.columns:
            steps = whole_numbers(_take(self._labels, rows), "frame_index")
            rows = rows[np.argsort(steps, kind="stable")]
        table = _take(self._labels, rows)
        wanted = [c for c in dict.fromkeys(columns) if c in self.columns and c not in _LABELS]
        if not wanted or not len(rows):
            return table
        first, last = np.searchsorted(self._group_starts, [rows.min(), rows.max()], "right") - 1
        with readable(self.name):
            groups = self._recent.get(
                (first, last, *wanted),
                lambda: self._file.read_row_groups(range(first, last + 1), wanted),
            )
        values = _take(groups, rows - self._group_starts[first])
        for key in table.column_names:
            values = values.append_column(key, table[key])
        return values

    def _all_rows(self, episode: int) -> Array:
        if "episode_index" in self.columns and (others := self.episodes.keys() - {episode}):
            raise DamagedDataError(f"its rows have the episode_index {min(others)}.")
        return np.arange(self._group_starts[-1])

    def _read(self, columns: Sequence[str]) -> pa.Table:
        return self._file.read(columns, use_threads=False).combine_chunks()


def _take(table: pa.Table, rows: Array) -> pa.Table:
    if not len(rows) or (np.diff(rows) == 1).all():
        return table.slice(rows[0] if len(rows) else 0, len(rows))
    return table.take(rows)


class DataFiles:
    def __init__(self, metadata: MetaFolder) -> None:
        self._meta = metadata
        self._open: Recent[_DataFile] = Recent(2)
        self._contents: dict[str, frozenset[int]] = {}
        self._file_of: dict[int, str] = {}
        self.unreadable: dict[str, str] = {}
        """The shared files that could not be read, with the reason."""

    @cached_property
    def files(self) -> list[str]:
        """The tables that LeRobot would read. Others count only if there are none of those."""
        names = [name for name in self._meta.source.walk("data") if name.endswith(".parquet")]
        # In v3.0, LeRobot reads any table in a chunk's folder, whatever its name.
        in_chunks = {name for name in names if self._meta.info.is_v3 and name.count("/") == 2}
        own = [name for name in names if name in in_chunks or self._meta.fits_template(name)]
        return own or list(filter(self._meta.holds_data, names))

    def locate(self, episode: int, named: str | None) -> str | None:
        """The file that really holds an episode, which may not be the `named` one.

        One converter names the file before the right one, so the following files are tried first.
        """
        if not self._meta.info.is_v3 or (named and episode in self.contents(named)):
            return named
        if episode not in self._file_of and not self._has_read_all:
            fits = self._meta.fits_template
            for name in sorted(self.files, key=lambda n: (not fits(n), n < (named or ""))):
                if episode in self.contents(name):
                    break
        if episode not in self._file_of and named in self.unreadable:
            raise DamagedDataError(self.unreadable[named])
        return self._file_of.get(episode)

    @property
    def _has_read_all(self) -> bool:
        return len(self._contents) >= len(self.files) and self._contents.keys() >= self._file_set

    @cached_property
    def _file_set(self) -> set[str]:
        return set(self.files)

    def contents(self, name: str) -> frozenset[int]:
        """The episodes in a shared file."""
        if name not in self._contents:
            try:
                self._contents[name] = frozenset(self._file(name).episodes)
            except DamagedDataError as error:
                self._contents[name], self.unreadable[name] = frozenset(), str(error)
            for episode in self._contents[name]:
                self._file_of.setdefault(episode, name)
        return self._contents[name]

    def read(self, episode: int, name: str, columns: Sequence[str] = ()) -> pa.Table:
        """An episode's rows in order, with the `_LABELS` and those of `columns` that exist."""
        return self._file(name).read(episode, columns)

    def _file(self, name: str) -> _DataFile:
        return self._open.get(name, lambda: _DataFile(self._meta, name))
