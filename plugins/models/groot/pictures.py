"""How GR00T frames a picture before Qwen sees it, and OpenCV's INTER_AREA to the last bit."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, Self

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError
from calib.contracts.processor import Size
from calib.files.arrays import Array
from calib.plugins.models.groot.settings import Pictures
from calib.processing.resizing import resize

_ONE = 2048  # OpenCV's weights for enlarging are whole numbers of this many parts.


@dataclass(frozen=True)
class Framing:
    """Pad to a square if asked, resize, keep the middle, and resize again."""

    filter: Literal["area", "bilinear", "bicubic"]
    pads: bool
    first: Size | int
    """The size of the first resizing, or the length of its shorter side. `last` is the second's."""
    kept: Size | float
    """The size of the crop, or its share of each side."""
    last: Size | int

    @classmethod
    def of(cls, stated: Pictures, is_native: bool, origin: str) -> Self:
        target, edge, crop = (
            stated.image_target_size,
            stated.shortest_image_edge,
            stated.image_crop_size,
        )
        pads, share = stated.letter_box_transform, stated.crop_fraction
        if is_native and stated.use_albumentations and edge and share:
            return cls("area", pads, edge, share, edge)
        if target is None:
            raise CalibError(f"{origin} has no image_target_size. Restore the file.")
        share = share or (min(1, crop[0] / target[0]) if crop else 1.0)
        if stated.use_albumentations:
            size = edge or (target if is_native else target[0])
            return cls("area", pads, size, share, size)
        if is_native:
            return cls("bilinear", pads, target, min(crop or target, target), target)
        side = edge or target[0]
        return cls("bicubic", pads, (side, side), (max(1, round(side * share)),) * 2, target)

    def sizes(self, frame: Size) -> tuple[Size, Size, Size]:
        """A frame's size after the first resizing, after the crop, and at the end."""
        if self.pads:
            limits.require_within(max(frame) ** 2, limits.IMAGE_PIXELS, "A padded image's pixels")
        first = _fitted((max(frame),) * 2 if self.pads else frame, self.first)
        limits.require_within(first[0] * first[1], limits.IMAGE_PIXELS, "A resized image's pixels")
        kept = self.kept
        if not isinstance(kept, tuple):
            kept = max(1, int(first[0] * kept)), max(1, int(first[1] * kept))
        return first, kept, _fitted(kept, self.last)

    def apply(self, frame: Array) -> Array:
        first, kept, last = self.sizes((frame.shape[0], frame.shape[1]))
        if self.pads:
            lacking = (max(frame.shape[:2]) - side for side in frame.shape[:2])
            frame = np.pad(frame, [*((n // 2, n - n // 2) for n in lacking), (0, 0)])
        to_whole: Callable[[float], int] = round if self.filter == "bilinear" else int
        top, left = (to_whole((a - b) / 2) for a, b in zip(first, kept, strict=True))
        middle = self._resized(frame, first)[top : top + kept[0], left : left + kept[1]]
        return self._resized(middle, last)

    def _resized(self, frame: Array, size: Size) -> Array:
        if self.filter == "area":
            return resize_by_area(frame, size)
        return resize(frame, size, self.filter)


def _fitted(size: Size, wanted: Size | int) -> Size:
    if isinstance(wanted, tuple):
        return wanted
    scale = wanted / min(size)
    return round(size[0] * scale), round(size[1] * scale)


def resize_by_area(picture: Array, size: Size) -> Array:
    (height, width), (rows, columns) = picture.shape[:2], size
    if (height, width) == size:
        return picture
    if rows > height or columns > width:
        return _enlarged(picture, size)
    if height % rows or width % columns:
        across = _averaged(picture.transpose(1, 0, 2), columns).transpose(1, 0, 2)
        means = _averaged(across, rows)
    else:
        cell = height // rows, width // columns
        sums = picture.reshape(rows, cell[0], columns, cell[1], 3).sum((1, 3), np.float32)
        means = (sums + 2) // 4 if cell == (2, 2) else sums * np.float32(1 / (cell[0] * cell[1]))
    return np.ascontiguousarray(np.rint(means).clip(0, 255), np.uint8)


def _averaged(values: Array, count: int) -> Array:
    """Shrink the first axis a pixel at a time, since the order of the sums decides the rounding."""
    values, means = np.ascontiguousarray(values), np.zeros((count, *values.shape[1:]), np.float32)
    for sources, weights in zip(*_overlaps(len(values), count), strict=True):
        means += values[sources] * weights[:, None, None]
    return means


@lru_cache
def _overlaps(size: int, count: int) -> tuple[Array, Array]:
    """[taps, count]: the pixels under each output, and their shares of it."""
    stride = 1 / (count / size)
    starts = np.arange(count) * stride
    sources = starts.astype(int) + np.arange(int(stride) + 2)[:, None]
    overlaps = np.minimum(sources + 1, np.minimum(starts + stride, size)) - np.maximum(
        sources, starts
    )
    weights = np.where(overlaps > 1e-3, overlaps / np.minimum(stride, size - starts), 0)
    return np.minimum(sources, size - 1), weights.astype(np.float32)


def _enlarged(picture: Array, size: Size) -> Array:
    (left, right), (a, b) = _neighbours(picture.shape[1], size[1])
    across = (picture[:, left] * a[:, None] + picture[:, right] * b[:, None]) >> 4
    (above, below), (a, b) = _neighbours(len(picture), size[0])
    total = (across[above] * a[:, None, None] >> 16) + (across[below] * b[:, None, None] >> 16)
    return np.ascontiguousarray((total + 2) >> 2, np.uint8)


@lru_cache
def _neighbours(size: int, count: int) -> tuple[Array, Array]:
    """[2, count]: the two pixels that make each output, and their weights."""
    outputs, ratio = np.arange(count), count / size
    first = np.floor(outputs * (1 / ratio)).astype(int)
    share = ((outputs + 1) - (first + 1) * ratio).astype(np.float32)
    share = np.where(share > 0, share % 1, 0)
    weights = np.rint(np.array([1 - share, share]) * _ONE).astype(np.int32)
    return np.minimum([first, first + 1], size - 1), weights
