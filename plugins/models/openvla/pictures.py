"""TensorFlow's JPEG, Lanczos resize and crop, in its own float32 order of operations."""

import io
from functools import lru_cache

import numpy as np
import simplejpeg
from PIL import Image

from calib.files.arrays import Array

SIDE = 224
_RADIUS = 3
_CROP_AREA = 0.9
_F = np.float32


def through_jpeg(frame: Array) -> Array:
    """Compress a frame that needs resizing, as OFT's deployment does to match its training data."""
    if frame.shape[:2] == (SIDE, SIDE):
        return frame
    file = io.BytesIO()
    Image.fromarray(frame).save(file, "JPEG", quality=95, subsampling="4:2:0")
    return np.asarray(simplejpeg.decode_jpeg(file.getvalue(), fastdct=True, fastupsample=False))


def resize(frame: Array) -> Array:
    """Resize uint8 [H, W, 3] to [224, 224, 3], ignoring the aspect ratio."""
    rows = _resample(frame.astype(_F))
    both = _resample(np.ascontiguousarray(rows.transpose(1, 0, 2))).transpose(1, 0, 2)
    return np.ascontiguousarray(np.rint(both).clip(0, 255), np.uint8)


def center_crop(picture: Array) -> Array:
    """The middle 90% of the area, enlarged again, as the deployed policy sees it."""
    share = np.sqrt(_F(_CROP_AREA))
    start = (1 - share) / 2
    step = (start + share - start) * _F(SIDE - 1) / _F(SIDE - 1)
    points = start * _F(SIDE - 1) + np.arange(SIDE, dtype=_F) * step
    low, high = np.floor(points).astype(int), np.ceil(points).astype(int)
    weight = (points - np.floor(points))[:, None, None]
    values = picture.astype(_F) * _F(1 / 255)
    for _ in ("across", "down"):
        values = np.ascontiguousarray(values.transpose(1, 0, 2))
        values = values[low] + (values[high] - values[low]) * weight
    return np.asarray((values.clip(0, 1) * _F(255.5)).astype(np.uint8))


def _resample(values: Array) -> Array:
    """Resize the first axis tap by tap, since a matrix product would round as its library
    pleases."""
    result = np.zeros((SIDE, *values.shape[1:]), _F)
    tap = np.empty_like(result)
    for sources, weights in zip(*_taps(len(values)), strict=True):
        values.take(sources, axis=0, out=tap, mode="clip")  # The default mode would copy.
        result += np.multiply(tap, weights[:, None, None], out=tap)
    return result


@lru_cache
def _taps(size: int) -> tuple[Array, Array]:
    """[taps, 224]: the source index and weight of each tap of each output."""
    stride = 1 / (_F(SIDE) / _F(size))
    spread = max(stride, _F(1))
    centres = (np.arange(SIDE, dtype=_F) + _F(0.5)) * stride
    first = np.ceil(centres - _RADIUS * spread - _F(0.5)).clip(0, size - 1).astype(int)
    last = np.floor(centres + _RADIUS * spread - _F(0.5)).clip(0, size - 1).astype(int)
    sources = first + np.arange((last - first).max() + 1)[:, None]
    x = np.abs((sources.astype(_F) + _F(0.5) - centres) * (1 / spread))
    angle = _F(np.pi) * x

    def sine(angles: Array) -> Array:
        return np.asarray(np.sin(angles.astype(np.float64)), _F)

    with np.errstate(invalid="ignore"):
        kernel = _RADIUS * sine(angle) * sine(angle / _RADIUS) / (_F(np.pi) * _F(np.pi) * x * x)
    weights = np.where(x <= 1e-3, _F(1), kernel) * ((x <= _RADIUS) & (sources <= last))
    return np.minimum(sources, size - 1), weights * (1 / weights.sum(axis=0))
