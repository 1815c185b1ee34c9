"""Opens a checkpoint's or dataset's files, in a folder or in a Hugging Face repository."""

import os
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.paths import user_path
from calib.files.listing import Kind, Source

__all__ = ["Folder", "Kind", "Source", "Subfolder", "open_source"]

_HUB_ID = re.compile(
    r"(?P<repository>(?P<owner>[A-Za-z0-9][\w.-]*)/[\w.-]+)"
    r"(?:/(?P<folder>\w[\w.-]*(?:/\w[\w.-]*)*)/?)?(?:@(?P<revision>\S+))?",
    re.ASCII,
)
_HUB_URL = re.compile(
    r"(?:hf://|https?://(?:huggingface|hf)\.co/)(?:datasets/|models/)?([\w.-]+/[\w.-]+)"
    r"(?:(?:@|/(?:tree|blob|resolve|commit)/)([^/?#]+))?"
)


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


class Subfolder(Source):
    """One folder of another source."""

    def __init__(self, whole: Source, folder: str) -> None:
        self._whole, self._start = whole, f"{folder}/"
        self.label, self.commit = f"{whole.label}/{folder}", whole.commit

    def at_tag(self, tag: str) -> Source:
        return Subfolder(self._whole.at_tag(tag), self._start.rstrip("/"))

    def walk(self, under: str = "", depth: int = 8) -> list[str]:
        names = self._whole.walk((self._start + under).rstrip("/"), depth)
        return [name.removeprefix(self._start) for name in names]

    def _has(self, name: str) -> bool:
        return self._whole.has(self._start + name)

    def _fetch(self, name: str) -> Path:
        return self._whole.path(self._start + name)

    def is_on_disk(self, name: str) -> bool:
        return self._whole.is_on_disk(self._start + name)


def open_source(location: str, revision: str | None, kind: Kind, key: str) -> Source:
    """Open a local path, or else `owner/name[/folder][@revision]`. Errors name `key`."""
    path = Path(os.path.normpath(user_path(location)))
    if location and path.exists():
        return Folder(path)
    hub_id = _HUB_ID.fullmatch(location)
    # A long path that starts in a folder here is a mistyped one, and the hub need not hear of it.
    if hub_id and not (hub_id["folder"] and user_path(hub_id["owner"]).exists()):
        return _open_id(hub_id, revision, kind, key)
    if "://" in location:
        fix = f"Copy or mount its files on this machine, and give that folder as {key}."
        if on_hub := _HUB_URL.match(location):
            fix = f"Write {key}={'@'.join(map(unquote, filter(None, on_hub.groups())))}"
        raise CalibError(
            f"{key}={location} is a URL, and calib reads only folders and Hugging Face ids. {fix}"
        )
    raise CalibError(
        f"{key}={location} does not exist. Give a folder, or a Hugging Face id such as owner/name."
    )


def _open_id(hub_id: re.Match[str], revision: str | None, kind: Kind, key: str) -> Source:
    from calib.files.hub import open_repository

    repo_id, folder, pinned = hub_id.group("repository", "folder", "revision")
    if pinned and revision and pinned != revision:
        raise CalibError(
            f"{key}={hub_id[0]} names one revision, and {key.partition('.')[0]}.revision="
            f"{revision} another. Give only one."
        )
    revision = pinned or revision
    if kind == "dataset" and not revision and (own := _lerobot_copy(repo_id, folder or "")):
        log.info("Using %s, as LeRobot does. For the hub's copy, add @main to the id.", own)
        return Folder(own)
    repository = open_repository(repo_id, revision, kind, key)
    if folder and not repository.walk(folder):
        raise CalibError(f"{repo_id} has no folder {folder}. Correct {key}.")
    return Subfolder(repository, folder) if folder else repository


def _lerobot_copy(repo_id: str, folder: str) -> Path | None:
    """Where LeRobot records and edits a dataset, and looks for it before it asks the hub."""
    from huggingface_hub.constants import HF_HOME

    root = user_path(os.environ.get("HF_LEROBOT_HOME") or f"{HF_HOME}/lerobot") / repo_id
    is_old_download = (root / ".cache/huggingface/download").exists()  # LeRobot passes these over.
    is_dataset = (root / folder / "meta/info.json").is_file()
    return root / folder if is_dataset and not is_old_download else None
