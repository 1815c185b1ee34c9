"""What `calib serve` records: a Parquet file for each episode, with a row for each request."""

import io
import os
import uuid
from collections.abc import Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from pydantic import BaseModel

from calib.files.arrays import Array
from calib.files.publishing import written_whole

SUFFIX = ".episode.parquet"
HEADER_KEY = b"calib.recording"
IMAGE_PREFIX = "image:"


class Header(BaseModel):
    """What holds for a whole episode. It is kept as JSON in the file's metadata."""

    version: Literal[1] = 1
    task: str
    cameras: dict[str, tuple[int, int]]
    """The height and width of each."""
    state_width: int | None
    checkpoint: str
    convention: str | None = None
    """What the actions' gripper values mean, if the policy's family tells."""


class EpisodeWriter:
    """Its file is hidden until `finish`, so a kill leaves nothing that looks whole."""

    def __init__(self, folder: Path, header: Header, started: float) -> None:
        self.header, self.steps, self._started = header, 0, started
        numbers = pa.list_(pa.float32())
        columns = {"time": pa.float64(), "state": numbers, "actions": pa.list_(numbers)}
        columns |= {IMAGE_PREFIX + camera: pa.binary() for camera in header.cameras}
        self._schema = pa.schema(columns, {HEADER_KEY: header.model_dump_json()})
        stamp = datetime.fromtimestamp(started, UTC).strftime("%Y%m%d-%H%M%S-%f")
        path = folder / f"{stamp}-{uuid.uuid4().hex[:6]}{SUFFIX}"
        with ExitStack() as stack:
            self._file = stack.enter_context(stack.enter_context(written_whole(path)).open("wb"))
            self._writer = stack.enter_context(
                pq.ParquetWriter(
                    self._file,
                    self._schema,
                    compression="none",
                    use_dictionary=False,
                    write_statistics=False,
                    write_page_checksum=True,
                )
            )
            self._publishing = stack.pop_all()

    def add(
        self, time: float, frames: Mapping[str, Array], state: Array | None, actions: Array | None
    ) -> None:
        """Each row is a group of its own, so that one frame can be read without the rest."""
        row = {IMAGE_PREFIX + camera: _png(frame) for camera, frame in frames.items()}
        signals = {"state": state, "actions": actions}
        numbers = {name: values.tolist() for name, values in signals.items() if values is not None}
        table = pa.Table.from_pylist(
            [{"time": time - self._started, **numbers, **row}], self._schema
        )
        self._writer.write_table(table)
        self.steps += 1

    def finish(self) -> None:
        with self._publishing:
            self._writer.close()
            self._file.flush()
            os.fsync(self._file.fileno())

    def abandon(self, error: BaseException) -> None:
        self._publishing.__exit__(type(error), error, None)


def _png(frame: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
