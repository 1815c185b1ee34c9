"""Warnings about the data, which are logged and also recorded in the set being made."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

log = logging.getLogger("calib")
_recorded: ContextVar[list[str] | None] = ContextVar("warnings", default=None)


def warn(message: str) -> None:
    """Log a warning. While warnings are being recorded, each is given once."""
    recorded = _recorded.get()
    if recorded is not None:
        if message in recorded:
            return
        recorded.append(message)
    log.warning(message)


@contextmanager
def recording() -> Iterator[list[str]]:
    """Collect the warnings given inside the block."""
    recorded: list[str] = []
    token = _recorded.set(recorded)
    try:
        yield recorded
    finally:
        _recorded.reset(token)
