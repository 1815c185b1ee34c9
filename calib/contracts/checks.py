"""Finds bad data in episodes, frames and samples, and tells it from a failing machine or a bug."""

import csv
import errno
import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, DamagedEpisodeError, first_line
from calib.contracts.episodes import Episode, Signals
from calib.contracts.sample import Sample, sequence_length
from calib.files.arrays import BFLOAT16, Array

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


def check_episode(episode: Episode) -> None:
    limits.require_within(episode.length, limits.EPISODE_STEPS, "The number of steps")
    limits.require_instruction(episode.task)


def check_signals(signals: Signals, length: int) -> None:
    for name in ("state", "action"):
        values = getattr(signals, name)
        if values is not None and getattr(values, "ndim", None) != 2:
            raise TypeError(f"read_signals must give the {name} as a NumPy array [steps, n].")
    arrays = signals.arrays()
    for name, rows in {**arrays, "task": signals.task}.items():
        if len(rows) != length:
            raise DamagedDataError(f"{name} has {len(rows)} rows for {length} steps.")
    for name, values in arrays.items():
        limits.require_within(math.prod(values.shape[1:]), limits.WIDTH, f"The width of {name}")
        if values.dtype.kind not in "biuf":
            raise DamagedDataError(f"{name} holds {values.dtype} values, which are not numbers.")
    for text in signals.task:
        limits.require_instruction(text)


def check_finite(signals: Signals) -> None:
    for name, values in signals.arrays().items():
        if not np.isfinite(values).all():
            step = np.argwhere(~np.isfinite(values))[0, 0]
            raise DamagedDataError(f"its {name} is NaN or infinite at step {step}.")


def rgb_frame(frame: Any, step: int) -> Array:
    """The frame as uint8 [H, W, 3]. As in the models' loaders, grey is repeated and alpha
    dropped."""
    # A reader may give a Pillow image.
    if getattr(frame, "mode", None) in ("1", "P", "CMYK", "YCbCr"):
        frame = frame.convert("RGB")
    pixels = np.atleast_3d(frame)
    is_picture = np.ndim(frame) in (2, 3) and pixels.size and pixels.shape[2] <= 4
    if not is_picture or pixels.dtype != np.uint8:
        # Floats and wider integers are not scaled: nothing says what their range is.
        raise DamagedDataError(
            f"the frame of step {step} is {pixels.dtype} {list(np.shape(frame))}, and a frame "
            "must be uint8 [height, width, 3] with levels from 0 to 255."
        )
    return pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1].repeat(3, axis=2)


def check_size(frame: Array, step: int, size: Sequence[int]) -> None:
    if frame.shape[:2] != tuple(size):
        raise DamagedDataError(
            f"the frame of step {step} is {frame.shape[1]}×{frame.shape[0]} pixels, and another "
            f"is {size[1]}×{size[0]}. A camera's frames must have one size in an episode."
        )


def require_sound(sample: Sample, origin: str) -> None:
    """Refuse a sample that is too long or not finite. `origin` names it in the message."""
    tokens = max(sequence_length(sample), len(sample.get("inputs_embeds", ())))
    if tokens > limits.ROWS:
        raise CalibError(
            f"The sample of {origin} has {tokens:,} tokens, and the limit is {limits.ROWS:,}. "
            "Shorten its instruction, or give the model fewer frames or a shorter chunk."
        )
    for key, array in sample.items():
        if not _is_finite(array):
            raise CalibError(
                f"{key} is NaN or infinite for {origin}. "
                "Check the checkpoint's weights and statistics, and the data."
            )


def _is_finite(array: Array) -> bool:
    if array.dtype == BFLOAT16:  # An exponent of all ones is infinity or NaN.
        return bool((array.view(np.uint16) & 0x7FFF).max(initial=0) < 0x7F80)
    return array.dtype.kind not in "fc" or bool(np.isfinite(array).all())
