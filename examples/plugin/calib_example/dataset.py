import csv
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydantic import Field

from calib.plugin import (
    CalibError,
    DamagedDataError,
    Dataset,
    DatasetOptions,
    Episode,
    Index,
    Signal,
    Signals,
    Source,
    decode_rgb,
    read_text,
)

Table = dict[str, list[str]]  # Each column's cells, by its heading.


class CsvPngOptions(DatasetOptions):
    delimiter: str = Field(",", min_length=1, max_length=1)


class CsvPng(Dataset):
    options: CsvPngOptions

    @staticmethod
    def recognises(source: Source) -> bool:
        return any(name.endswith("/steps.csv") for name in source.walk(depth=2))

    def files(self) -> list[Path]:
        names = self.source.walk(depth=3)
        return [self.source.path(name) for name in names if name.endswith((".csv", ".png"))]

    def scan(self) -> Index:
        self.choose_split(["train"])  # Refuses any other dataset.split.
        names, header = self.source.walk(depth=3), []
        pictures = [n.split("/") for n in names if n.endswith(".png") and n.count("/") == 2]
        index = Index(cameras=sorted({camera for _, camera, _ in pictures}))
        index.missing = sorted({f"{folder}/steps.csv" for folder, _, _ in pictures} - set(names))
        for name in (n for n in names if n.split("/")[1:] == ["steps.csv"]):
            with self.tolerating(index.damaged), self.reading(name):
                table = self._table(name)
                if list(table) != (header := header or list(table)):
                    raise DamagedDataError(f"its columns differ from the first episode's {header}.")
                task = next(filter(None, table["task"]), "")
                index.episodes.append(Episode(task, len(table["step"]), origin=name))
        return index

    def read_signals(self, episode: Episode) -> Signals:
        table = self._table(episode.origin)
        state, action = (_numbers(table, self._columns(s, table)) for s in ("state", "action"))
        return Signals(np.arange(episode.length), table["task"], state=state, action=action)

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[np.ndarray]:
        names = [episode.origin.replace("/steps.csv", f"/{camera}/{step}.png") for step in steps]
        if absent := [name for name in names if not self.source.has(name)]:
            raise DamagedDataError(f"{absent[0]} is missing.")
        return [decode_rgb(self.source.path(name).read_bytes()) for name in names]

    def column_names(self, signal: Signal) -> list[str]:
        return self._columns(signal, self._table(self.episodes[0].origin))

    def _columns(self, signal: Signal, table: Table) -> list[str]:
        chosen, header = getattr(self.options, signal), list(table)
        if not set(chosen or ()) <= set(header):
            raise CalibError(f"dataset.{signal}={chosen} must name columns out of {header}.")
        return chosen or [column for column in header if column.startswith(signal)]

    def _table(self, name: str) -> Table:
        text = io.StringIO(read_text(self.source.path(name)))
        delimiter = self.options.delimiter
        lines = csv.reader(text, delimiter=delimiter, skipinitialspace=True, strict=True)
        rows = [
            [" ".join(cell.split()) for cell in line] for line in lines if "".join(line).strip()
        ]
        header = [cell.lower() for cell in rows[0]] if rows else []
        if len(rows) < 2 or not {"step", "task"} <= set(header):
            raise DamagedDataError(
                f"it needs a first row with 'step' and 'task', and rows below; it has {header}. "
                "Remove any title, and set dataset.delimiter if that is not a comma."
            )
        if twice := [column for column in header if column and header.count(column) > 1]:
            raise DamagedDataError(f"two columns are called '{twice[0]}'.")
        for step, row in enumerate(rows[1:]):
            if len(row) != len(header) or row[header.index("step")] not in (f"{step}", f"{step}.0"):
                raise DamagedDataError(f"{row} should be step {step}, with {len(header)} cells.")
        return {column: [row[n] for row in rows[1:]] for n, column in enumerate(header) if column}


def _numbers(table: Table, columns: list[str]) -> np.ndarray | None:
    values = np.empty((len(table["step"]), len(columns)), np.float32)
    for step, column in np.ndindex(values.shape):
        try:
            values[step, column] = float(cell := table[columns[column]][step])
        except ValueError:
            raise DamagedDataError(
                f"{columns[column]} is '{cell}' at step {step}. Write numbers as in -1234.5."
            ) from None
    return values if columns else None
