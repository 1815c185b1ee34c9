"""A set in the making: a hidden folder, and a journal of the slices that are safely in it."""

import glob
import json
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

import xxhash

from calib.base.notices import log
from calib.contracts.format import Place
from calib.files.fingerprints import fingerprint

_JOURNAL_VERSION = 2
_READ_BYTES = 2**18


class Draft:
    def __init__(self, folder: Path, key: str, header_size: Callable[[Path], int]) -> None:
        """`key` names the work. Whatever an earlier run left under another key is discarded.

        `header_size` gives the bytes at the start of a file that are written last.
        """
        self.folder = folder
        self._key, self._header_size = key, header_size
        self._journal = folder / ".journal"
        self._sizes: dict[str, int] = {}
        self.entries: list[dict[str, Any]] = []

    @property
    def done(self) -> int:
        """How many samples are committed."""
        return int(self.entries[-1]["done"]) if self.entries else 0

    @property
    def is_sealed(self) -> bool:
        return bool(self.entries) and "sealed" in self.entries[-1]

    def reopen(self) -> None:
        """Put the folder back as it was at the last commit whose bytes are still intact."""
        lines = self._intact_lines()
        self.entries = [json.loads(line)[0] for line in lines]
        if self.is_sealed:
            return
        sound = list(takewhile(self._is_intact, self.entries))
        if len(sound) < len(self.entries):
            log.info("Part of the unfinished set is damaged, and is made again.")
        elif not sound and self._journal.exists():
            log.info("Starting over: inputs or libraries have changed since the unfinished run.")
        self.entries = sound
        self._sizes = {name: end for e in sound for name, (_, end, _) in e["added"].items()}
        sizes = self._sizes | {self._journal.name: sum(map(len, lines[: len(sound)]))}
        self.folder.mkdir(exist_ok=True)
        for path in list(self.folder.iterdir()):
            if path.name in sizes:
                os.truncate(path, sizes[path.name])
            else:
                path.unlink()

    def commit(self, done: int, grown: Iterable[Path], note: Mapping[str, Any]) -> None:
        """Record which bytes each file gained, with their checksum."""
        added = {}
        for path in dict.fromkeys(grown):
            start, end = self._sizes.get(path.name, self._header_size(path)), _sync(path)
            added[path.name], self._sizes[path.name] = (start, end, _hash(path, start, end)), end
        self._record({"done": done, "added": added, "note": note})

    def seal(self, names: list[str]) -> None:
        """Record that these files are final, so that all that is left is to move them."""
        for name in names:
            _sync(self.folder / name)
        self._record({"done": self.done, "sealed": names})

    def visible_files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if not path.name.startswith("."))

    def discard(self) -> None:
        self.entries, self._sizes = [], {}
        shutil.rmtree(self.folder, ignore_errors=True)

    def _record(self, entry: dict[str, Any]) -> None:
        line = json.dumps([entry, self._seal_of(entry)]) + "\n"
        with self._journal.open("ab") as journal:
            journal.write(line.encode("ascii"))
        self.entries.append(entry)

    def _seal_of(self, entry: Mapping[str, Any]) -> str:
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
                entry, seal = json.loads(line)
                if seal != self._seal_of(entry) or not line.endswith(b"\n"):
                    break
                lines.append(line)
        return lines


def drafts(place: Place) -> list[Path]:
    """The unfinished sets of this name. Each has its own folder, so none costs another its work."""
    return list(place.folder.glob(f".{glob.escape(place.name)}.{'[0-9a-f]' * 12}.partial"))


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
