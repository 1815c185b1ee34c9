"""Results in the making. What a killed run leaves, the next one takes up or clears away."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from calib.files.publishing import locked


@contextmanager
def drafting(path: Path, recipe: str | None = None, keep: bool = True) -> Iterator[Path]:
    """A name in a folder of its own, which becomes `path` if the block succeeds.

    With a `recipe`, the folder outlives a failure, for the next run that has the same one.
    Without `keep` it is only scratch space.
    """
    folder = path.with_name(f".{path.name}.unfinished")
    draft = folder / (recipe or "draft")
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(folder.with_suffix(".lock"), f"Waiting for another run that writes {path}."):
        if folder.exists() and not (recipe and draft.exists()):
            shutil.rmtree(folder)
        folder.mkdir(exist_ok=True)
        try:
            yield draft
            if keep and path.is_dir():  # No folder can replace another in one step.
                path.replace(folder / "replaced")
            if keep:
                draft.replace(path)
        finally:
            if not (recipe and draft.exists()):
                shutil.rmtree(folder)
