"""Errors that a user can act on. Each message names the cause and the fix."""

import difflib
import importlib
import shlex
from collections.abc import Iterable
from types import ModuleType

from calib.base.version import DISTRIBUTION


class CalibError(Exception):
    """A problem with the user's input, shown as one message without a traceback."""


class DamagedDataError(CalibError):
    """A file does not hold what its format promises."""


class DamagedEpisodeError(DamagedDataError):
    """Damage confined to some episodes, which `dataset.on_error=skip` can leave out."""

    def __str__(self) -> str:
        return f"{self.args[0]} Restore the file, or leave it out with dataset.on_error=skip."


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that points to the nearest choice, or else lists them."""
    known = sorted(choices)
    if grouped := [f"'{key}'" for key in known if key.endswith(f".{word}")]:
        return f"Did you mean {' or '.join(grouped)}?"
    if nearest := difflib.get_close_matches(word, known, n=1):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {shortlist(known, 30)}." if known else "There are none."


def shortlist(items: Iterable[object], most: int = 5) -> str:
    """Join the first few items, and count the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def first_line(error: BaseException) -> str:
    """A library's error as one sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".") + "."


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra provides it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise CalibError(
            f"{purpose} needs the '{extra}' extra ({error}). Run: {install_command(extra)}"
        ) from error


def install_command(extra: str) -> str:
    """A pip command that names the extra's packages, and so works however calib was installed."""
    from importlib.metadata import distributions

    listed = (r for found in distributions(name=DISTRIBUTION) for r in found.requires or ())
    wanted = dict.fromkeys(r.partition(";")[0] for r in listed if r.endswith(f'extra == "{extra}"'))
    return shlex.join(["pip", "install", *(wanted or [f".[{extra}]"])])
