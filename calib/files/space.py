"""Checks that a disk has room for a result, before any long work starts."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from calib.base.errors import CalibError
from calib.base.terminal import format_size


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
