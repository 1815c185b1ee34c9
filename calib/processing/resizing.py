"""torch's resizing filters in NumPy, so that a processor gives upstream's pixels without torch."""

from functools import lru_cache
from typing import Literal

import numpy as np
from PIL import Image

from calib.contracts.processor import Size
from calib.files.arrays import Array

Filter = Literal["bilinear", "bicubic", "pillow"]
"""torch's antialiased filters, or Pillow's bicubic one, which differs by a grey level or two."""


def letterbox(picture: Array, size: Size, *, centred: bool, fill: float = 0.0) -> Array:
    """LeRobot's resize with padding: float32 [3, height, width] from -1 to 1.

    The padding goes to the left and the top, unless it is `centred`.
    """
    ratio = max(picture.shape[0] / size[0], picture.shape[1] / size[1])
    height, width = (max(1, int(side / ratio)) for side in picture.shape[:2])
    top, left = ((size[0] - height) // (1 + centred), (size[1] - width) // (1 + centred))
    planes = np.ascontiguousarray(picture.transpose(2, 0, 1)) / np.float32(255)
    padded = np.full((3, *size), 2 * fill - 1, np.float32)
    inside = _interpolated(_interpolated(planes, width, axis=2), height, axis=1)
    np.subtract(2 * inside, 1, out=padded[:, top : top + height, left : left + width])
    return padded


def _interpolated(planes: Array, count: int, axis: int) -> Array:
    """Bilinear interpolation along one axis, without antialiasing."""
    size = planes.shape[axis]
    if size == count:
        return planes
    # torch finds each place with one fused multiply-add in float32, so it is rounded only once.
    stride = float(np.float32(size) / np.float32(count))
    places = (stride * (np.arange(count) + 0.5) - 0.5).astype(np.float32).clip(min=0)
    before = places.astype(np.intp)
    share = (places - before.astype(np.float32)).reshape(-1, *[1] * (2 - axis))
    mixed, after = planes.take(before, axis), planes.take(before + 1, axis, mode="clip")
    mixed *= 1 - share
    after *= share
    mixed += after
    return mixed


def resize(picture: Array, size: Size, filter: Filter) -> Array:
    """uint8 [height, width, 3], equal in every bit to what torch or Pillow gives."""
    if filter == "pillow":
        return np.asarray(Image.fromarray(picture).resize(size[::-1], Image.Resampling.BICUBIC))
    across = _filtered(picture.transpose(1, 0, 2), size[1], filter).transpose(1, 0, 2)
    return np.ascontiguousarray(_filtered(across, size[0], filter))


def _filtered(values: Array, count: int, filter: Filter) -> Array:
    """Resize the first axis, in the fixed-point arithmetic that torch uses for uint8."""
    if len(values) == count:
        return values
    sources, weights, bits = _taps(len(values), count, filter)
    values = np.ascontiguousarray(values)
    sums = np.full((count, *values.shape[1:]), 1 << (bits - 1), np.int32)
    for source, weight in zip(sources, weights, strict=True):
        sums += values[source] * weight[:, None, None]
    return (sums >> bits).clip(0, 255).astype(np.uint8)


@lru_cache
def _taps(size: int, count: int, filter: Filter) -> tuple[Array, Array, int]:
    """The pixels under each output and their integer weights, both [taps, count], and how many
    bits of a weight are its fraction."""
    stride = size / count
    stretch = max(stride, 1)  # Shrinking widens the filter, which is the antialiasing.
    reach = stretch * (1 if filter == "bilinear" else 2)
    centres = stride * (np.arange(count) + 0.5)
    first = (centres - reach + 0.5).astype(int).clip(min=0)
    end = (centres + reach + 0.5).astype(int).clip(max=size)
    sources = first + np.arange((end - first).max())[:, None]
    x = np.abs((sources - centres + 0.5) * (1 / stretch))
    if filter == "bilinear":
        weights = (1 - x).clip(min=0)
    else:  # Keys's cubic, with a = -0.5.
        near, far = (1.5 * x - 2.5) * x * x + 1, ((-0.5 * x + 2.5) * x - 4) * x + 2
        weights = np.select([x < 1, x < 2], [near, far])
    weights *= sources < end
    weights /= weights.sum(axis=0)
    # A weight gets as many bits as let the largest one fit into an int16.
    bits = next((n for n in range(22) if int(0.5 + weights.max() * 2 ** (n + 1)) >= 2**15), 22)
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    return sources.clip(max=size - 1), whole, bits
