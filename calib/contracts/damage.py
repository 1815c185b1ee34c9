"""Whose fault a failed read is: the file's, the machine's, or the reader's own."""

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
# An absent file is a fact about the copy, and parsers use the other codes for bad content.
_ABOUT_THE_FILE = {
    *(errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG),
    *(errno.EINVAL, errno.EPERM, errno.EOVERFLOW, errno.ENOSYS),
}


@contextmanager
def blaming(label: str, origin: str, *, whole: bool) -> Iterator[None]:
    """What a parser raises becomes an error that names the file. Anything else is a bug."""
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
    """For code that walks a structure which only the file vouches for, such as a pickle's."""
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
