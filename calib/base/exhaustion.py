"""Running out of disk or memory, or lacking a library on a robot, as a short message.

Every command and public function passes through `explaining_exhaustion`. Code that knows the
folder, or better advice, wraps its own work in one of the two narrower context managers.
"""

import errno
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from calib.base.errors import CalibError
from calib.base.installs import explaining_a_missing_library

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NUMPYS_SHORT_WRITE = re.compile(r"\d+ requested and \d+ written|Not enough free space to write")


class FullDiskError(CalibError, OSError):
    """A full disk. It is an OSError too, so that code that can do without a file ignores it."""


class FullMemoryError(CalibError):
    """The work does not fit in the memory of the machine or of its GPU."""


@contextmanager
def explaining_exhaustion() -> Iterator[None]:
    with explaining_a_full_disk(), explaining_a_full_memory(), explaining_a_missing_library():
        yield


@contextmanager
def explaining_a_full_disk(where: object = None) -> Iterator[None]:
    try:
        yield
    except CalibError:
        raise
    except Exception as error:
        if (number := _why_no_room(error)) is None:
            raise
        place = where or getattr(error, "filename", None)
        explained = FullDiskError(
            f"There is no more room {f'in {place}' if place else 'on the disk'} "
            f"({os.strerror(number)}). Free some space, then run the same command to continue."
        )
        explained.errno = number
        raise explained from None


def _why_no_room(error: BaseException | None) -> int | None:
    """The errno of a full disk, if that caused the error.

    Libraries in Rust, C++ and Go keep only the errno's text, and torch.save raises an error of its
    own while it handles the OSError.
    """
    while error is not None:
        for number in _NO_ROOM:
            if getattr(error, "errno", None) == number or _says(error, os.strerror(number)):
                return number
        if isinstance(error, OSError) and _NUMPYS_SHORT_WRITE.search(str(error)):
            return errno.ENOSPC
        error = error.__cause__ or error.__context__
    return None


def _says(error: BaseException, words: str) -> bool:
    return words.lower() in str(error).lower()


@contextmanager
def explaining_a_full_memory(*fixes: str) -> Iterator[None]:
    """`fixes` are settings that would need less, such as "dtype=bfloat16"."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        torch = sys.modules.get("torch")
        # Only CUDA's allocator has an error of its own. The others raise a plain RuntimeError.
        on_host = isinstance(error, MemoryError) or _says(error, "DefaultCPUAllocator")
        on_gpu = torch is not None and isinstance(error, torch.OutOfMemoryError)
        if not (on_host or on_gpu or _says(error, "out of memory")):
            raise
        place = "This machine" if on_host else "The GPU"
        advice = memory_advice(fixes if on_host else (*fixes, "device=cpu"))
        raise FullMemoryError(f"{place} ran out of memory. {advice}") from None


def memory_advice(fixes: tuple[str, ...]) -> str:
    return f"Free some, or use {' or '.join(fixes)}." if fixes else "Free some, and try again."
