"""Reads what `calib serve` records, which `recording.py` describes."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from calib.base.errors import DamagedDataError
from calib.files.recording import HEADER_KEY, JOURNAL_SUFFIX, LENGTH, SUFFIX, Header


def episode_names(files: Sequence[str]) -> list[str]:
    """A server that was killed between writing an episode and deleting its journal leaves both."""
    finished = {name.removesuffix(SUFFIX) for name in files if name.endswith(SUFFIX)}
    return [
        name
        for name in files
        if name.endswith((SUFFIX, JOURNAL_SUFFIX))
        and name.removesuffix(JOURNAL_SUFFIX) not in finished
    ]


def read_header(path: Path) -> tuple[Header, int]:
    """An episode's header, and its number of steps."""
    steps = list(_steps_of_journal(path)) if path.name.endswith(JOURNAL_SUFFIX) else None
    with _opened(path if steps is None else steps[0]) as file:
        stored = file.metadata
    if stored.num_rows != stored.num_row_groups:
        raise DamagedDataError("it is not laid out as `calib serve` writes it.")
    header = Header.model_validate_json(stored.metadata[HEADER_KEY.encode()])
    return header, stored.num_rows if steps is None else len(steps)


def read_steps(path: Path, steps: Sequence[int], columns: Sequence[str]) -> pa.Table:
    if path.name.endswith(JOURNAL_SUFFIX):
        stored = list(_steps_of_journal(path))
        return pa.concat_tables(_opened(stored[step]).read(columns) for step in steps)
    with _opened(path) as file:
        return file.read_row_groups(list(steps), columns)


def _steps_of_journal(path: Path) -> Iterator[pa.Buffer]:
    with pa.memory_map(str(path)) as journal:
        while len(prefix := journal.read(LENGTH.size)) == LENGTH.size:
            length, again = LENGTH.unpack(prefix)
            if length != again:
                raise DamagedDataError("the length of one of its steps is damaged.")
            if not 0 < length <= journal.size() - journal.tell():
                return  # The writing of this step was cut short.
            yield journal.read_buffer(length)


def _opened(source: Path | pa.Buffer) -> pq.ParquetFile:
    return pq.ParquetFile(source, page_checksum_verification=True)
