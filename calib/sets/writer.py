"""Writes a set so that it has its final names only when it is complete."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import pyarrow as pa
import pyarrow.parquet as pq

from calib.base import registry
from calib.base.errors import CalibError, shortlist
from calib.base.notices import log
from calib.contracts.format import Format, Place
from calib.contracts.sample import Content, Sample
from calib.files.fingerprints import checksum, fingerprint
from calib.files.space import explaining_a_full_disk, require_space
from calib.sets.draft import Draft, drafts
from calib.sets.metadata import (
    FRAMES,
    SCHEMA,
    metadata_files,
    read_metadata,
    set_id,
    summarize,
    write_metadata,
)
from calib.sets.verify import find_damage

SLICE = 16
"""Samples per slice: the unit of committing, resuming and sharing out work."""


class SetWriter:
    def __init__(
        self,
        place: Place,
        format_config: Mapping[str, Any],
        content: Content,
        recipe: str,
        *,
        overwrite: bool = False,
        conditions: Any = None,
    ) -> None:
        """`recipe` hashes what determines the samples; a resumed run also shares `conditions`."""
        self.place, self.content, self.overwrite = place, content, overwrite
        self.format_name: str = format_config["plugin"]
        self.format: Format = registry.build("format", format_config)
        self.format.require_fit(self.format_name, content)
        self.id = set_id(recipe, self.format_name, place.name)
        self.path = place.file(".json")
        folder = place.folder / f".{place.name}.{self.id}.partial"
        self.draft = Draft(folder, fingerprint(self.id, conditions))
        self._staged = Place(folder, place.name, place.count)

    def existing(self) -> dict[str, Any] | None:
        """The metadata of the set that has this name now."""
        with suppress(CalibError, OSError):
            return read_metadata(self.path)
        return None

    def is_up_to_date(self) -> bool:
        existing = self.existing()
        same = existing is not None and existing["set"]["id"] == self.id
        return same and not self.overwrite and not find_damage(self.path)

    def check_target(self, names: Sequence[str] = ()) -> None:
        """Refuse to replace anything but an earlier, damaged copy of this same set."""
        existing = self.existing()
        if self.overwrite or (existing and existing["set"]["id"] == self.id):
            return
        wanted = {self.path.name, *self.format.claims(self.place.name), *names}
        if taken := sorted(name for name in wanted if (self.place.folder / name).exists()):
            raise CalibError(
                f"{self.place.folder} already holds {shortlist(taken, 3)}, of a different "
                "set or program. Choose another folder or name, or replace it with overwrite=true."
            )

    def require_space(self, size: float) -> None:
        remaining = size * (1 - self.draft.done / self.place.count)
        fix = "Take fewer frames, or write to another disk."
        require_space([(self.place.folder, remaining)], "The set", fix)

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Hold the output against other runs. A failure with nothing to resume leaves no trace."""
        folder = self.place.folder
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        try:
            with explaining_a_full_disk(folder), _locked(folder / f".{self.place.name}.lock"):
                try:
                    self.draft.reopen()
                    if self.draft.is_sealed:
                        self._publish()
                    yield
                finally:
                    if not self.draft.entries:
                        self.draft.discard()
        finally:
            for path in created:
                with suppress(OSError):  # Only empty folders go.
                    path.rmdir()

    def append(self, samples: Sequence[Sample], note: Mapping[str, Any] | None = None) -> None:
        start = self.draft.done
        grown = self.format.append(self._staged, start, samples)
        self.draft.commit(start + len(samples), grown, note or {})

    def finish(
        self, frames: pa.Table, about: Mapping[str, Any], attachments: Mapping[str, bytes]
    ) -> None:
        """`about` has `hidden_dim`, `dataset`, `model` and `provenance`."""
        if not self.draft.done == len(frames) == self.place.count:
            raise RuntimeError(f"{self.draft.done} of {self.place.count} samples were written.")
        metadata = {
            "format": self.format.label,
            "version": self.format.version,
            "num_frames": len(frames),
            **{key: about[key] for key in ("hidden_dim", "dataset", "model")},
            **summarize(frames),
            "provenance": about["provenance"],
        }
        metadata["set"] = {
            "schema": SCHEMA,
            "name": self.place.name,
            "id": self.id,
            "format": self.format_name,
            "content": self.content,
            "storage": self.format.finish(self._staged, frames, metadata),
        }
        pq.write_table(frames, self._staged.file(FRAMES))
        for suffix, data in attachments.items():
            self._staged.file(suffix).write_bytes(data)
        files = {
            path.name: {"size": path.stat().st_size, "xxh3_128": checksum(path)}
            for path in self.draft.visible_files()
        }
        if self.path.name in files:
            raise CalibError(f"This format writes {self.path.name} itself. Choose another name.")
        self.check_target(list(files))
        write_metadata(self._staged.file(".json"), {**metadata, "files": files})
        self.draft.seal([*files, self.path.name])
        self._publish()

    def _publish(self) -> None:
        """Move the sealed files into place. The metadata goes last: it declares the set whole."""
        names = self.draft.entries[-1]["sealed"]
        waiting = [name for name in names if (self.draft.folder / name).exists()]
        if waiting == names:
            for name in self._replaced(names):
                (self.place.folder / name).unlink(missing_ok=True)
        for name in waiting:
            (self.draft.folder / name).replace(self.place.folder / name)
        self.draft.discard()
        if self.content != "targets":  # Unfinished work under this name can no longer take it.
            for stale in drafts(self.place):
                shutil.rmtree(stale, ignore_errors=True)

    def _replaced(self, names: Sequence[str]) -> list[str]:
        """The files to remove: all of any set that shares a file name with this one."""
        doomed = [*self.format.claims(self.place.name)]
        for path in metadata_files(self.place.folder):
            with suppress(CalibError):
                theirs = [*read_metadata(path)["files"], path.name]
                doomed += theirs if set(theirs) & set(names) else []
        return [*doomed, self.path.name]


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    lock = filelock.FileLock(path)
    while not lock.is_locked:
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            log.info("Another run is writing this set. Waiting for it.")
            lock.acquire()
        if not path.exists():  # Its last holder removed it just as we opened it.
            lock.release()
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        lock.release()
