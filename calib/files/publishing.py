"""Gives finished files their final names, so that no reader sees half of a result."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from calib.base.errors import CalibError, shortlist
from calib.base.exhaustion import explaining_a_full_disk
from calib.base.notices import log


@contextmanager
def locked(path: Path, waiting: str = "") -> Iterator[None]:
    """Hold a lock file against other processes. `waiting` is logged if one of them has it."""
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        if waiting:
            log.info(waiting)
        lock.acquire()
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()  # filelock notices when it has locked a file that is gone.
        lock.release()


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A temporary name that becomes `path` if the block succeeds, and vanishes otherwise."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    with explaining_a_full_disk(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def holding(folder: Path, lock: str, waiting: str = "") -> Iterator[None]:
    """Keep other runs from a folder's result: check what is there inside this, never before it.

    The folder is made, and goes again if nothing is left in it.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with explaining_a_full_disk(folder), locked(folder / lock, waiting):
            yield
    finally:
        for path in created:
            with suppress(OSError):  # Only empty folders go.
                path.rmdir()


def publishing_in(folder: Path) -> AbstractContextManager[None]:
    """Hold this from `require_free` to `publish`: results of any name may share a file name."""
    return locked(folder / ".publishing")


def require_free(folder: Path, names: Iterable[str], overwrite: str) -> None:
    """Refuse to replace files. `overwrite` is how the user would ask for it."""
    if taken := sorted(name for name in set(names) if (folder / name).exists()):
        raise CalibError(
            f"{folder} already holds {shortlist(taken, 3)}, of a different result or program. "
            f"Choose another folder or name, or replace it with {overwrite}."
        )


def publish(staged: Path, folder: Path, names: Sequence[str], replaced: Iterable[str] = ()) -> None:
    """Move files in order, after removing `replaced`. The last name declares the result whole.

    If it is killed halfway, the same call completes it.
    """
    waiting = [name for name in names if (staged / name).exists()]
    if len(waiting) == len(names):
        for name in (names[-1], *replaced):
            (folder / name).unlink(missing_ok=True)
    for name in waiting:
        (staged / name).replace(folder / name)
