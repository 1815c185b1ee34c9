"""Files by relative name, wherever they are kept."""

import posixpath
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Literal

from calib.base.errors import CalibError

Kind = Literal["model", "dataset"]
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

    def at_tag(self, tag: str) -> "Source":
        """The same repository at a tag, if it has that tag and the user named no revision."""
        return self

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
