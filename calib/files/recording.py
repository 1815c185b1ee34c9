"""What `calib serve` records: a Parquet file for each episode, with a row for each request.

A Parquet file cannot be read until its footer is written, which a full disk or a kill prevents.
So an episode is first a journal, in which each step is a whole Parquet file of one row, preceded
by its length. A journal can be read at any time, up to its last whole step.
"""

import io
import os
import struct
import uuid
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from PIL import Image
from pydantic import BaseModel

from calib.files.arrays import Array
from calib.files.parquet import MAGIC, Column, Index, Kind
from calib.files.publishing import written_whole

SUFFIX, JOURNAL_SUFFIX = ".episode.parquet", ".episode.journal"
IMAGE_PREFIX = "image:"
HEADER_KEY = "calib.recording"
LENGTH = struct.Struct("<II")  # It is written twice, so that damage is not taken for the end.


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
        self.header, self._started = header, started
        self._columns = [
            Column("time", Kind.DOUBLE),
            Column("state", Kind.FLOAT, depth=1),
            Column("actions", Kind.FLOAT, depth=2),
            *(Column(IMAGE_PREFIX + camera, Kind.BYTES) for camera in header.cameras),
        ]
        self._metadata = {HEADER_KEY: header.model_dump_json()}
        self._index = Index(self._columns, self._metadata)
        self._sizes: list[tuple[int, int]] = []  # of each step's pages, and of its own footer
        stamp = datetime.fromtimestamp(started, UTC).strftime("%Y%m%d-%H%M%S-%f")
        self.path = folder / f"{stamp}-{uuid.uuid4().hex[:6]}{JOURNAL_SUFFIX}"

    @property
    def steps(self) -> int:
        return len(self._sizes)

    def add(
        self, time: float, frames: Mapping[str, Array], state: Array | None, actions: Array | None
    ) -> None:
        """After a failure the journal may end in part of a step, so add no more to it."""
        pictures = (_png(frames[camera]) for camera in self.header.cameras)
        row = zip(self._columns, (time - self._started, state, actions, *pictures), strict=True)
        pages = [column.page(value) for column, value in row]
        (alone := Index(self._columns, self._metadata)).add(pages)
        data, footer = b"".join(page.data for page in pages), alone.footer()
        length = len(MAGIC) + len(data) + len(footer)
        record = b"".join([LENGTH.pack(length, length), MAGIC, data, footer])
        if self.steps:
            with self.path.open("ab") as journal:
                journal.write(record)
        else:
            with written_whole(self.path) as draft:
                draft.write_bytes(record)
        self._index.add(pages)
        self._sizes.append((len(data), len(footer)))

    def finish(self) -> None:
        """Turn the journal into the episode's Parquet file. If that fails, the journal stays."""
        with written_whole(self.path.with_suffix(".parquet")) as draft, draft.open("wb") as file:
            file.write(MAGIC)
            with self.path.open("rb") as journal:
                for pages, footer in self._sizes:
                    journal.seek(LENGTH.size + len(MAGIC), os.SEEK_CUR)
                    file.write(journal.read(pages))
                    journal.seek(footer, os.SEEK_CUR)
            file.write(self._index.footer())
            file.flush()
            os.fsync(file.fileno())
        self.path.unlink()


def _png(frame: Array) -> bytes:
    buffer = io.BytesIO()
    Image.fromarray(frame).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
