"""Warnings about the data, which are logged and also recorded in the set being made."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("calib")
_recorded: ContextVar[list[str] | None] = ContextVar("warnings", default=None)
_quiet: ContextVar[bool] = ContextVar("quiet", default=False)


def warn(message: str) -> None:
    """Log a warning. While warnings are being recorded, each is given once."""
    recorded = _recorded.get()
    if recorded is not None:
        if message in recorded:
            return
        recorded.append(message)
    if not _quiet.get():
        log.warning(message)


@contextmanager
def recording(quiet: bool = False) -> Iterator[list[str]]:
    """Collect the warnings that this thread gives inside the block.

    `quiet` is for a worker, whose warnings are given again where its result arrives.
    """
    recorded: list[str] = []
    outer_recorded, outer_quiet = _recorded.set(recorded), _quiet.set(quiet)
    try:
        yield recorded
    finally:
        _recorded.reset(outer_recorded)
        _quiet.reset(outer_quiet)
