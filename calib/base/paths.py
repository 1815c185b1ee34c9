"""Paths as people type them."""

import os
from pathlib import Path


def user_path(text: str | os.PathLike[str]) -> Path:
    """An absolute path. As in a shell, `~name` is a home folder only if there is such a user."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111  Path's own raises instead.
