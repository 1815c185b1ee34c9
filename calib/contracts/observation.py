"""What a robot sees and is told, and the checks that it passes before any policy gets it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, first_line
from calib.files.arrays import Array


@dataclass(frozen=True)
class Observation:
    images: Mapping[str, Array]
    """By camera: uint8 RGB [H, W, 3] of any size, or a history [T, H, W, 3], oldest first."""
    state: Array | None = None
    """The raw values, in the units of the training data."""
    task: str = ""


def checked_frames(image: Any, camera: str) -> Array:
    """The image or history as uint8 [T, H, W, 3]. Anything that could be misread is refused."""
    frames = _array(image, f"The image of {camera}")
    is_whole = frames.dtype.kind in "iu" and frames.size > 0
    if frames.dtype != np.uint8 and not (is_whole and frames.min() >= 0 and frames.max() < 256):
        raise CalibError(
            f"The image of {camera} is {frames.dtype}, so its range is unknown. Give uint8 from 0 "
            "to 255: for floats from 0 to 1, that is (image * 255).round().astype('uint8')."
        )
    if frames.ndim not in (3, 4) or frames.shape[-1] != 3 or not frames.size:
        raise CalibError(
            f"The image of {camera} has shape {list(frames.shape)}. "
            "Give [height, width, 3], with red, green and blue last."
        )
    if frames.shape[-3] * frames.shape[-2] > limits.IMAGE_PIXELS:
        raise CalibError(
            f"The image of {camera} has over {limits.IMAGE_PIXELS:,} pixels. Shrink it."
        )
    return frames.astype(np.uint8, copy=False).reshape(-1, *frames.shape[-3:])


def checked_values(values: Any, shape: tuple[int, ...], name: str) -> Array:
    """The values in float32, provided that they are finite and have this shape."""
    if values is None:
        raise CalibError(f"This policy reads a {name} of shape {list(shape)}. Give it as {name}=.")
    found = _array(values, f"The {name}")
    if found.dtype.kind not in "biuf":
        raise CalibError(f"The {name} is of type {found.dtype}. Give numbers.")
    if found.shape != shape:
        raise CalibError(
            f"The {name} has shape {list(found.shape)}, and this policy takes {list(shape)}. "
            "Give the values that it was trained on, with no padding and no batch axis."
        )
    with np.errstate(over="ignore"):
        found = found.astype(np.float32)
    if not np.isfinite(found).all():
        place = np.argwhere(~np.isfinite(found))[0].tolist()
        raise CalibError(f"The {name} is NaN or infinite at {place}. Check where it comes from.")
    return found


def checked_task(task: Any) -> str:
    if not isinstance(task, str) or not task.strip():
        raise CalibError(f"The task is {task!r:.40}. Give the instruction as text: task='…'.")
    limits.require_instruction(task)
    return task


def _array(values: Any, what: str) -> Array:
    try:
        return np.asarray(values)
    except (ValueError, TypeError, RuntimeError) as error:
        raise CalibError(f"{what} is not an array: {first_line(error)} Give NumPy's.") from None
