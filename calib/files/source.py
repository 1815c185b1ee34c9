"""A checkpoint's or dataset's files, in a folder or in a Hugging Face repository."""

import os
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from calib.base.errors import CalibError

Kind = Literal["model", "dataset"]
_HUB_ID = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_LFS_POINTER = b"version https://git-lfs"


class Source(ABC):
    """Files by relative name. Hidden ones, such as `.DS_Store` and `._*`, are never listed."""

    label: str
    commit: str | None = None
    """The hub revision; None for a folder."""

    @abstractmethod
    def walk(self, under: str = "", depth: int = 8) -> list[str]:
        """The sorted names of the files at most `depth` levels below a subfolder."""

    @abstractmethod
    def _has(self, name: str) -> bool: ...

    @abstractmethod
    def _fetch(self, name: str) -> Path: ...

    @abstractmethod
    def is_on_disk(self, name: str) -> bool:
        """Whether `path` would return without a download."""

    def has(self, name: str) -> bool:
        return self._has(self._inside(name))

    def path(self, name: str) -> Path:
        """A file's place on this machine, after a download if one is needed."""
        name = self._inside(name)
        if not self._has(name):
            raise CalibError(f"{self.label} has no file {name}. Check that the copy is complete.")
        path = self._fetch(name)
        if path.stat().st_size < 1024 and path.read_bytes().startswith(_LFS_POINTER):
            raise CalibError(
                f"{path} is a Git LFS pointer: the large files were not downloaded. "
                "Run `git lfs pull` in that clone."
            )
        return path

    def _inside(self, name: str) -> str:
        # By name, not by resolving links: the Hugging Face cache links each file to elsewhere.
        normal = posixpath.normpath(name.replace("\\", "/"))
        if re.match(r"/|\.\.(/|$)|[A-Za-z]:/", normal) or "\0" in normal:
            raise CalibError(
                f"The metadata of {self.label} names '{name}', which is outside its folder. "
                "Such paths are never followed; correct the metadata."
            )
        return normal


class Folder(Source):
    """A local folder, or a single file seen as a folder that holds only it."""

    def __init__(self, path: Path) -> None:
        self.label = str(path)
        self._only = path.name if path.is_file() else None
        self.root = path.parent if self._only else path

    def walk(self, under: str = "", depth: int = 8) -> list[str]:
        return [self._only] if self._only else sorted(self._walk(under, depth))

    def _walk(self, under: str, depth: int) -> Iterator[str]:
        if depth < 1 or not (self.root / under).is_dir():
            return
        with os.scandir(self.root / under) as entries:
            visible = [e for e in entries if not e.name.startswith((".", "__MACOSX", "lost+found"))]
        for entry in visible:
            name = posixpath.join(under, entry.name)
            if entry.is_dir():
                yield from self._walk(name, depth - 1)
            elif entry.is_file():
                yield name

    def _has(self, name: str) -> bool:
        return self._only in (None, name) and (self.root / name).is_file()

    def _fetch(self, name: str) -> Path:
        return self.root / name

    def is_on_disk(self, name: str) -> bool:
        return self.has(name)


def open_source(location: str, revision: str | None, kind: Kind, key: str) -> Source:
    """A local path if it exists, else a hub id. `key` is the setting that errors name."""
    path = Path(os.path.normpath(Path(location).expanduser().absolute()))
    if location and path.exists():
        return Folder(path)
    if _HUB_ID.fullmatch(location):
        from calib.files.hub import open_repository

        return open_repository(location, revision, kind, key)
    raise CalibError(
        f"{key}={location} does not exist. Give a folder, or a Hugging Face id such as owner/name."
    )
