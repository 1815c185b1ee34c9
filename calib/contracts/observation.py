"""What a robot sees and is told, and the checks that it passes before any policy gets it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, first_line
from calib.files.arrays import Array

Size = tuple[int, int]
"""Height and width."""

_THINNEST_BAR = 0.05  # of the side. Padding a frame of 5:4 to a square gives twice that.
_RATIO_TOLERANCE = 1.1  # Neighbouring usual formats, such as 4:3 and 3:2, differ by more.


@dataclass(frozen=True)
class Observation:
    images: Mapping[str, Array]
    """By camera: uint8 RGB [H, W, 3] of any size, or a history [T, H, W, 3], oldest first."""
    state: Array | None = None
    """The raw values, in the units of the training data."""
    task: str = ""
    noise: Array | None = None
    """The noise that a set stored with it. `act_on` uses it unless it is given another."""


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


def without_bars(frames: Array, trained: Size | None) -> Array:
    """[T, H, W, 3] without the black bars that openpi's clients add to make a frame square.

    Frames of exactly the size that the policy was `trained` on keep them, since the training data
    may have had them too.
    """
    count, height, width, _ = frames.shape
    if height != width or (height, width) == trained or frames[:, 0, 0].any():
        return frames
    lines = frames.reshape(count, height, -1).max(axis=0)  # Long rows are the quickest to reduce.
    rows = _between_bars(lines.max(axis=1) > 0)
    columns = _between_bars(lines.max(axis=0).reshape(width, -1).max(axis=1) > 0)
    if rows and not columns:
        return frames[:, rows]
    if columns and not rows:
        return frames[:, :, columns]
    return frames  # With black on all four sides, it is the scene that is dark.


def framing_doubt(frames: Array, trained: Size | None, centres_frames: bool) -> str | None:
    """Say how [T, H, W, 3] differs from the training frames, to follow "The image of CAMERA"."""
    if without_bars(frames, trained).shape != frames.shape:
        if centres_frames:
            return None
        return (
            "has black bars of padding, which change its aspect ratio. Unless the training data "
            "had the same, give the camera's own frame: the policy does its own resizing."
        )
    # A fine-tune may keep its base model's image shapes, which are square, so those say nothing.
    if trained is None or trained[0] == trained[1]:
        return None
    change = (frames.shape[2] / frames.shape[1]) / (trained[1] / trained[0])
    if max(change, 1 / change) <= _RATIO_TOLERANCE:
        return None
    return (
        f"has another aspect ratio than the checkpoint's height of {trained[0]} and width of "
        f"{trained[1]}. Give frames as they were in training, with no cropping or padding."
    )


def _between_bars(is_lit: Array) -> slice | None:
    """The rows or columns between two black bars, if there are such. The second bar may be one line
    thicker, and the scene beside a bar may be dark too."""
    first, last = int(is_lit.argmax()), int(is_lit[::-1].argmax())
    if (bar := min(first, last)) < _THINNEST_BAR * len(is_lit):
        return None
    return slice(bar, len(is_lit) - min(last, bar + 1))
