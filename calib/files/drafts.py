"""Unfinished work in a folder of its own, with a journal from which the next run resumes.

A draft's files only grow. Each commit adds a line to the journal with the checksums of the bytes
that they gained, so a run can tell exactly how much of an earlier run's work is still sound.
"""

import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any, Self

import xxhash

from calib.base.notices import log
from calib.files.fingerprints import fingerprint
from calib.files.publishing import holding

_JOURNAL_VERSION = 2
_READ_BYTES = 2**18


class Draft:
    """Use it as a context manager, under a lock. It leaves no trace if nothing was committed."""

    def __init__(
        self, folder: Path, key: str = "", header_size: Callable[[Path], int] = lambda path: 0
    ) -> None:
        """`key` is a hash of all that decides the work. Work under another key is discarded.

        `header_size` gives the number of bytes at the start of a file that are written last.
        """
        self.folder = folder
        self._key, self._header_size = key, header_size
        self._journal = folder / ".journal"
        self.entries: list[dict[str, Any]] = []
        self.sizes: dict[str, int] = {}
        """The committed size of each file, by its path within the folder."""

    def __enter__(self) -> Self:
        self.reopen()
        return self

    def __exit__(self, *exception: object) -> None:
        if not self.entries:
            self.discard()

    @property
    def done(self) -> int:
        """How many units of work are committed, such as samples or layers."""
        return int(self.entries[-1]["done"]) if self.entries else 0

    @property
    def sealed(self) -> list[str]:
        """The names of the final files, once `seal` has been called."""
        return list(self.entries[-1].get("sealed", ())) if self.entries else []

    def reopen(self) -> None:
        """Put the folder back as it was at the last commit whose bytes are still intact."""
        lines = self._intact_lines()
        self.entries = [json.loads(line)[0] for line in lines]
        if self.sealed:
            return
        sound = list(takewhile(self._is_intact, self.entries))
        if len(sound) < len(self.entries):
            log.info("Part of %s is damaged, and is made again.", self.folder)
        elif not sound and self._journal.exists():
            log.info("Starting over: inputs or libraries have changed since the unfinished run.")
        if not sound:
            self.discard()
        self.entries = sound
        self.sizes = {name: end for entry in sound for name, (_, end, _) in entry["added"].items()}
        sizes = self.sizes | {self._journal.name: sum(map(len, lines[: len(sound)]))}
        self.folder.mkdir(exist_ok=True)
        for name, path in files_under(self.folder, self.folder).items():
            if name not in sizes:
                path.unlink()
            elif path.stat().st_size > sizes[name]:
                os.truncate(path, sizes[name])

    def commit(
        self, done: int, grown: Iterable[Path], note: Mapping[str, Any] | None = None
    ) -> None:
        """Record the bytes that these files have gained. `note` is kept for the next run."""
        added = {}
        for path in dict.fromkeys(grown):
            name = path.relative_to(self.folder).as_posix()
            start, end = self.sizes.get(name, self._header_size(path)), _sync(path)
            added[name], self.sizes[name] = (start, end, _hash(path, start, end)), end
        self._record({"done": done, "added": added, "note": note or {}})

    def seal(self, names: list[str]) -> None:
        """Record that these files are final, so that all that is left is to move them."""
        for name in names:
            _sync(self.folder / name)
        self._record({"done": self.done, "sealed": names})

    def discard(self) -> None:
        self.entries, self.sizes = [], {}
        shutil.rmtree(self.folder, ignore_errors=True)

    def _record(self, entry: dict[str, Any]) -> None:
        line = json.dumps([entry, self._checksum(entry)]) + "\n"
        with self._journal.open("ab") as journal:
            journal.write(line.encode("ascii"))
        self.entries.append(entry)

    def _checksum(self, entry: Mapping[str, Any]) -> str:
        return fingerprint(_JOURNAL_VERSION, self._key, entry)

    def _is_intact(self, entry: Mapping[str, Any]) -> bool:
        return all(
            (path := self.folder / name).is_file()
            and path.stat().st_size >= end
            and _hash(path, start, end) == expected
            for name, (start, end, expected) in entry["added"].items()
        )

    def _intact_lines(self) -> list[bytes]:
        """The journal up to its first line that is torn, or was written for other work."""
        lines = []
        with suppress(OSError, ValueError, TypeError):
            for line in self._journal.read_bytes().splitlines(keepends=True):
                entry, expected = json.loads(line)
                if expected != self._checksum(entry) or not line.endswith(b"\n"):
                    break
                lines.append(line)
        return lines


@contextmanager
def cache_entry(folder: Path) -> Iterator[Draft]:
    """A draft that is never published. The folder's name must hash all that decides its files."""
    waiting = f"Waiting for another run that makes {folder}."
    lock = holding(folder.parent, f".{folder.name}.lock", waiting)
    with lock, Draft(folder, folder.name) as draft:
        yield draft


def files_under(path: Path, root: Path) -> dict[str, Path]:
    """The file at `path`, or all the files in that folder, by their paths from `root`."""
    files = filter(Path.is_file, (path, *path.rglob("*")))
    return {file.relative_to(root).as_posix(): file for file in files}


def _sync(path: Path) -> int:
    """Flush a file to the disk, and return its size."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
        return os.fstat(file.fileno()).st_size


def _hash(path: Path, start: int, end: int) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        file.seek(start)
        while data := file.read(max(0, min(_READ_BYTES, end - file.tell()))):
            digest.update(data)
    return digest.hexdigest()
