"""What `calib serve` records: a Parquet file for each episode, with a row for each request.

A Parquet file cannot be read until its footer is written, which a full disk or a kill prevents.
So an episode is first a journal, in which each step is a whole Parquet file of one row, preceded
by its length. A journal can be read at any time, up to its last whole step.
"""

import io
import os
import struct
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from pydantic import BaseModel

from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.publishing import written_whole

SUFFIX, JOURNAL_SUFFIX = ".episode.parquet", ".episode.journal"
IMAGE_PREFIX = "image:"
_HEADER_KEY = b"calib.recording"
_LENGTH = struct.Struct("<II")  # It is written twice, so that damage is not taken for the end.
_STORAGE = {
    "compression": "none",
    "use_dictionary": False,
    "write_statistics": False,
    "write_page_checksum": True,
}


class Header(BaseModel):
    """What holds for a whole episode. It is kept as JSON in the file's metadata."""

    version: Literal[1] = 1
    task: str
    cameras: dict[str, tuple[int, int]]
    """The height and width of each camera's frames."""
    state_width: int | None
    checkpoint: str
    convention: str | None = None
    """What the actions' gripper values mean, if the policy's family tells."""


class EpisodeWriter:
    """Appends to a journal. A step is kept once `add` has returned, whatever happens next."""

    def __init__(self, folder: Path, header: Header, started: float) -> None:
        self.header, self.steps, self._started = header, 0, started
        numbers = pa.list_(pa.float32())
        columns = {"time": pa.float64(), "state": numbers, "actions": pa.list_(numbers)}
        columns |= {IMAGE_PREFIX + camera: pa.binary() for camera in header.cameras}
        self._schema = pa.schema(columns, {_HEADER_KEY: header.model_dump_json()})
        stamp = datetime.fromtimestamp(started, UTC).strftime("%Y%m%d-%H%M%S-%f")
        self.path = folder / f"{stamp}-{uuid.uuid4().hex[:6]}{JOURNAL_SUFFIX}"

    def add(
        self, time: float, frames: Mapping[str, Array], state: Array | None, actions: Array | None
    ) -> None:
        """After a failure the journal may end in part of a step, so add no more to it."""
        row = {IMAGE_PREFIX + camera: _png(frame) for camera, frame in frames.items()}
        signals = {"state": state, "actions": actions}
        numbers = {name: values.tolist() for name, values in signals.items() if values is not None}
        table = pa.Table.from_pylist(
            [{"time": time - self._started, **numbers, **row}], self._schema
        )
        pq.write_table(table, step := io.BytesIO(), **_STORAGE)
        record = _LENGTH.pack(step.tell(), step.tell()) + step.getvalue()
        if self.steps:
            with self.path.open("ab") as journal:
                journal.write(record)
        else:
            with written_whole(self.path) as draft:
                draft.write_bytes(record)
        self.steps += 1

    def finish(self) -> None:
        """Turn the journal into the episode's Parquet file. If that fails, the journal stays."""
        with written_whole(self.path.with_suffix(".parquet")) as draft, draft.open("wb") as file:
            with pq.ParquetWriter(file, self._schema, **_STORAGE) as writer:
                for step in _steps_of_journal(self.path):
                    # Each row is a group of its own, so that a frame can be read without the rest.
                    writer.write_table(_opened(step).read().cast(self._schema))
            file.flush()
            os.fsync(file.fileno())
        self.path.unlink()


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
    header = Header.model_validate_json(stored.metadata[_HEADER_KEY])
    return header, stored.num_rows if steps is None else len(steps)


def read_steps(path: Path, steps: Sequence[int], columns: Sequence[str]) -> pa.Table:
    if path.name.endswith(JOURNAL_SUFFIX):
        stored = list(_steps_of_journal(path))
        return pa.concat_tables(_opened(stored[step]).read(columns) for step in steps)
    with _opened(path) as file:
        return file.read_row_groups(list(steps), columns)


def _steps_of_journal(path: Path) -> Iterator[pa.Buffer]:
    with pa.memory_map(str(path)) as journal:
        while len(prefix := journal.read(_LENGTH.size)) == _LENGTH.size:
            length, again = _LENGTH.unpack(prefix)
            if length != again:
                raise DamagedDataError("the length of one of its steps is damaged.")
            if not 0 < length <= journal.size() - journal.tell():
                return  # The writing of this step was cut short.
            yield journal.read_buffer(length)


def _opened(source: Path | pa.Buffer) -> pq.ParquetFile:
    return pq.ParquetFile(source, page_checksum_verification=True)


def _png(frame: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
