"""Gives finished files their final names, so that no reader sees half of a result.

Every command takes the same steps. It locks the place with `holding`, checks under that lock that
the names are free and the disk has room, works in a `Draft`, and publishes the draft's files once
they are complete.
"""

import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

from calib.base.errors import CalibError, shortlist
from calib.base.exhaustion import explaining_a_full_disk
from calib.base.notices import log
from calib.base.paths import user_path
from calib.base.terminal import format_size
from calib.files.fingerprints import checksum


def output_folder(output_dir: str | None, in_sweep: bool, name: str, key: str) -> Path:
    """A result gets a folder `<name>-<key>` of its own, unless the user named one for it alone."""
    folder = user_path(output_dir or "outputs")
    return folder if output_dir and not in_sweep else folder / f"{name}-{key[:12]}"


@contextmanager
def holding(folder: Path, lock_name: str, waiting: str = "") -> Iterator[None]:
    """Keep other runs from a result in `folder`. Check what is there inside this, never before it.

    `waiting` is logged if another run has the lock. The folder is made if it is missing, and is
    then removed again if it ends up empty.
    """
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    lock = filelock.FileLock(folder / lock_name)
    try:
        with explaining_a_full_disk(folder):
            try:
                lock.acquire(blocking=False)
            except filelock.Timeout:
                if waiting:
                    log.info(waiting)
                lock.acquire()
            yield
    finally:
        if lock.is_locked:
            with suppress(OSError):
                (folder / lock_name).unlink()  # filelock notices if it locked a file that is gone.
            lock.release()
        for path in created:
            with suppress(OSError):  # rmdir refuses a folder that is not empty.
                path.rmdir()


def publishing_in(folder: Path) -> AbstractContextManager[None]:
    """Hold this from `require_free` to `publish`, since results of two names may share a file."""
    return holding(folder, ".publishing")


def require_free(folder: Path, names: Iterable[str], overwrite: str = "overwrite=true") -> None:
    """Refuse to replace any of these files. `overwrite` is how the user would ask for that."""
    if taken := sorted(name for name in set(names) if (folder / name).exists()):
        raise CalibError(
            f"{folder} already holds {shortlist(taken, 3)}, made from other inputs or not by "
            f"calib. Choose another folder or name, or replace it with {overwrite}."
        )


def publish(staged: Path, folder: Path, names: Sequence[str], replaced: Iterable[str] = ()) -> None:
    """Move files into `folder` in order, after removing `replaced`. The last one marks the result
    as complete. If the process is killed halfway, the same call moves the rest."""
    waiting = [name for name in names if (staged / name).exists()]
    if len(waiting) == len(names):
        for name in (names[-1], *replaced):
            (folder / name).unlink(missing_ok=True)
    for name in waiting:
        (staged / name).replace(folder / name)


def keep_edited(path: Path) -> None:
    """Move a file that the user changed out of the way of the one that will replace it."""
    kept = path.replace(path.with_stem(f"{path.stem}.edited-{checksum(path)[:6]}"))
    log.info("%s was edited, so it is kept as %s.", path, kept.name)


@contextmanager
def written_whole(path: Path) -> Iterator[Path]:
    """A temporary name for one small file, which becomes `path` only if the block succeeds."""
    draft = path.with_name(f".{uuid.uuid4().hex}.partial")
    with explaining_a_full_disk(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def require_space(needs: Iterable[tuple[Path, float]], what: str, fix: str) -> None:
    """`needs` gives bytes per folder. Folders on one disk share its room, and need not exist."""
    by_disk: dict[int, list[tuple[Path, float]]] = defaultdict(list)
    for folder, size in needs:
        existing = next(path for path in (folder, *folder.parents) if path.exists())
        by_disk[existing.stat().st_dev].append((existing, size))
    for sharing in by_disk.values():
        folder, needed = sharing[0][0], sum(size for _, size in sharing)
        if needed > (free := shutil.disk_usage(folder).free):
            raise CalibError(
                f"{what} needs about {format_size(needed)}, and {folder} has "
                f"{format_size(free)} free. {fix}"
            )
