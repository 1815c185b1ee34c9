"""A set in the making: a hidden folder, and a journal of the slices that are safely in it."""

import glob
import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.contracts.format import Place
from calib.files.fingerprints import fingerprint


class Draft:
    def __init__(self, folder: Path, key: str) -> None:
        """`key` names the work. Whatever an earlier run left under another key is discarded."""
        self.folder = folder
        self._key = key
        self._journal = folder / ".journal"
        self.entries: list[dict[str, Any]] = []

    @property
    def done(self) -> int:
        """How many samples are committed."""
        return int(self.entries[-1]["done"]) if self.entries else 0

    @property
    def is_sealed(self) -> bool:
        return bool(self.entries) and "sealed" in self.entries[-1]

    def reopen(self) -> None:
        """Put the folder back as it was at the last commit."""
        lines = self._intact_lines()
        self.entries = [json.loads(line)[0] for line in lines]
        if self.is_sealed:
            return
        sizes = {name: size for entry in self.entries for name, size in entry["sizes"].items()}
        self.folder.mkdir(exist_ok=True)
        found = {path.name: path.stat().st_size for path in self.folder.iterdir()}
        if any(found.get(name, -1) < size for name, size in sizes.items()):
            self.entries, lines, sizes = [], [], {}
        sizes[self._journal.name] = sum(map(len, lines))
        for name in found:
            if name in sizes:
                os.truncate(self.folder / name, sizes[name])
            else:
                (self.folder / name).unlink()

    def commit(self, done: int, grown: Iterable[Path], note: Mapping[str, Any]) -> None:
        sizes = {path.name: _sync(path) for path in grown}
        self._record({"done": done, "sizes": sizes, "note": note})

    def seal(self, names: list[str]) -> None:
        """Record that these files are final, so that all that is left is to move them."""
        for name in names:
            _sync(self.folder / name)
        self._record({"done": self.done, "sealed": names})

    def visible_files(self) -> list[Path]:
        return sorted(path for path in self.folder.iterdir() if not path.name.startswith("."))

    def discard(self) -> None:
        self.entries = []
        shutil.rmtree(self.folder, ignore_errors=True)

    def _record(self, entry: dict[str, Any]) -> None:
        line = json.dumps([entry, fingerprint(self._key, entry)]) + "\n"
        with self._journal.open("ab") as journal:
            journal.write(line.encode("ascii"))
        self.entries.append(entry)

    def _intact_lines(self) -> list[bytes]:
        """The journal up to its first line that is torn, or was written for other work."""
        lines = []
        with suppress(OSError, ValueError, TypeError):
            for line in self._journal.read_bytes().splitlines(keepends=True):
                entry, seal = json.loads(line)
                if seal != fingerprint(self._key, entry) or not line.endswith(b"\n"):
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
