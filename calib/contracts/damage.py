"""Decides whether a failed read is the fault of the file, the machine or the reader's code."""

import csv
import errno
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from calib.base.errors import CalibError, DamagedDataError, DamagedEpisodeError, first_line

_DAMAGE = (DamagedDataError, OSError, EOFError, ValueError, csv.Error, struct.error, zlib.error)
_STRUCTURE_ERRORS = (
    *(LookupError, TypeError, AttributeError),
    *(ValueError, ArithmeticError, RuntimeError),
)
# These codes mean that a file is absent, or that a parser rejects its content. Any other code means
# that the machine has failed.
_ABOUT_THE_FILE = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG),
    *(errno.EINVAL, errno.EPERM, errno.EOVERFLOW, errno.ENOSYS),
}


@contextmanager
def naming_damage(label: str, origin: str, *, whole: bool) -> Iterator[None]:
    """Turn a parser's error into one that names the file. Other errors are bugs, and pass."""
    try:
        yield
    except DamagedEpisodeError:
        raise
    except Exception as error:
        # Parsers raise subclasses of ValueError, such as JSONDecodeError. A plain one is as
        # likely to be a bug, which dataset.on_error=skip must never hide.
        if type(error) is ValueError or not isinstance(error, _DAMAGE):
            if not isinstance(error, CalibError):
                error.add_note(
                    f"The dataset's reader raised this on {label}: {origin}. "
                    "If the data is at fault, the reader should raise DamagedDataError."
                )
            raise
        if failure := _machine_failure(error):
            raise CalibError(
                f"{label}: {origin} could not be read: {failure.strerror}. That is no fault of "
                "the data. Check the disk or mount, the permissions and the limit on open files, "
                "then run the command again."
            ) from error
        if any(isinstance(e, UnicodeEncodeError) and label in e.object for e in causes(error)):
            raise CalibError(f"The path {label!r} is not valid UTF-8. Rename it.") from error
        cause = str(error) if isinstance(error, DamagedDataError) else first_line(error)
        if whole:
            raise DamagedDataError(f"{label}: {origin}: {cause} Restore the file.") from error
        raise DamagedEpisodeError(f"{label}: {origin}: {cause}") from error


@contextmanager
def parsing(what: str) -> Iterator[None]:
    """Treat errors such as KeyError as damage, in code that walks a structure read from a file."""
    try:
        yield
    except _STRUCTURE_ERRORS as error:
        raise DamagedDataError(f"{what} is not laid out as its format says ({error!r}).") from error


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """An error, and those that were being handled when it was raised."""
    while error is not None:
        yield error
        error = error.__context__


def _machine_failure(error: BaseException) -> OSError | None:
    failures = (cause for cause in causes(error) if isinstance(cause, OSError))
    return next((f for f in failures if f.errno in errno.errorcode.keys() - _ABOUT_THE_FILE), None)
