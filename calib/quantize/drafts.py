"""Results in the making, and files in the cache. The next run takes up what is sound of them."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calib.files.fingerprints import checksum, fingerprint
from calib.files.publishing import holding, written_whole


def unfinished(path: Path) -> Path:
    """The hidden folder in which a result is made."""
    return path.with_name(f".{path.name}.unfinished")


@contextmanager
def drafting(
    path: Path, key: str | None = None, place: Callable[[Path], object] | None = None
) -> Iterator[Path]:
    """A name in a folder of its own. If the block succeeds it becomes `path`, or goes to `place`.

    With a `key`, the folder outlives a failure, for the next run that has the same one.
    """
    folder = unfinished(path)
    draft = folder / (key or "draft")
    with holding(path.parent, f".{path.name}.lock", f"Waiting for another run that writes {path}."):
        if folder.exists() and not (key and draft.exists()):
            shutil.rmtree(folder)
        folder.mkdir(exist_ok=True)
        is_resumable = key is not None
        try:
            yield draft
            place(draft) if place else draft.replace(path)
            is_resumable = False
        finally:
            if not (is_resumable and draft.exists()):
                shutil.rmtree(folder, ignore_errors=True)


def cached_file(path: Path, make: Callable[[], object], *beside: Path) -> Path:
    """`make` writes the file and those `beside` it, unless they are as it once left them."""
    with holding(path.parent, f".{path.name}.making", f"Waiting for another run to make {path}."):
        if not is_intact(path, *beside):
            make()
            note_checksum(path, *beside)
    return path


def is_intact(path: Path, *beside: Path) -> bool:
    with suppress(OSError):
        return _checksum_file(path).read_bytes() == _checksum(path, *beside)
    return False


def note_checksum(path: Path, *beside: Path) -> None:
    with written_whole(_checksum_file(path)) as draft:
        draft.write_bytes(_checksum(path, *beside))


def _checksum(*paths: Path) -> bytes:
    return fingerprint([(path.name, checksum(path)) for path in paths]).encode()


def _checksum_file(path: Path) -> Path:
    return path.with_suffix(".checksum")
