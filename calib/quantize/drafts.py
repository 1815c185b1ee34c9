"""Large files in the making. What a killed run leaves, the next one takes up or clears away."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock


@contextmanager
def drafting(path: Path, recipe: str | None = None) -> Iterator[Path]:
    """A name in a folder of its own, which becomes `path` if the block succeeds.

    With a `recipe`, the folder outlives a failure, for the next run that has the same one.
    """
    folder = path.with_name(f".{path.name}.unfinished")
    draft = folder / (recipe or "draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(folder.with_suffix(".lock")):
        if folder.exists() and not (recipe and draft.exists()):
            shutil.rmtree(folder)
        folder.mkdir(exist_ok=True)
        try:
            yield draft
            draft.replace(path)
        finally:
            if not (recipe and draft.exists()):
                shutil.rmtree(folder)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The jobs of a sweep may want one file at the same time."""
    with FileLock(path):
        try:
            yield
        finally:
            with suppress(OSError):  # Whoever waits for it notices, and makes another.
                path.unlink()
