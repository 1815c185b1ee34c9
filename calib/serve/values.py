"""The value under one key of a request, in any of the forms that clients send it in."""

from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.observation import checked_frames
from calib.files.arrays import Array
from calib.serve.wire import Message, Unreadable

_NOTHING = object()


def has_key(request: Message, key: str) -> bool:
    return _look_up(request, key) is not _NOTHING


def value_at(request: Message, key: str) -> Any:
    """The value under a key, or None if the key is not there."""
    value = _look_up(request, key)
    if isinstance(value, Unreadable):
        raise CalibError(f"'{key}' {value.reason}")
    return None if value is _NOTHING else value


def is_empty(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size == 0
    return value is None or (isinstance(value, str | bytes | list | dict) and not value)


def image_at(request: Message, key: str) -> Array:
    """Like openpi's server, this also takes an image with channels first, or of floats to 1."""
    if not isinstance(image := value_at(request, key), np.ndarray):
        raise CalibError(f"'{key}' is of type {type(image).__name__}. Send a NumPy array.")
    pixels: Array = image
    if pixels.ndim == 3 and pixels.shape[0] == 3 != pixels.shape[2]:
        pixels = pixels.transpose(1, 2, 0)
    # Resizing can leave a float a little outside its range, which rounding takes back.
    if pixels.dtype.kind == "f" and pixels.size and -0.001 < pixels.min() <= pixels.max() < 1.001:
        pixels = np.rint(pixels * np.float32(255)).astype(np.uint8)
    return np.ascontiguousarray(checked_frames(pixels, f"'{key}'"))


def vector_at(request: Message, key: str) -> Array:
    value = value_at(request, key)
    if isinstance(value, np.ndarray) and value.ndim <= 1:
        return np.atleast_1d(value)
    items = value if isinstance(value, list) else [value]
    if not all(isinstance(n, float) or (isinstance(n, int) and abs(n) < 2**64) for n in items):
        raise CalibError(f"'{key}' is not a row of numbers. Send one, with no batch axis.")
    return np.array(items, np.float64)


def text_at(request: Message, key: str) -> str:
    """The text under a key, which is empty if the key is not there."""
    value = value_at(request, key)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise CalibError(f"'{key}' is not UTF-8. Send it as text.") from None
    if not isinstance(value, str | None):
        raise CalibError(f"'{key}' is of type {type(value).__name__}. Send text.")
    return value or ""


def keys_of(request: Message) -> list[str]:
    """The request's keys for an error message, with nested ones listed and empty ones marked."""
    listed = []
    for key, value in request.items():
        nested = value.items() if isinstance(value, dict) and value else [(None, value)]
        for inner, held in nested:
            name = f"{key!s:.60}" if inner is None else f"{key!s:.60}/{inner!s:.60}"
            listed.append(repr(name) + (" (empty)" if is_empty(held) else ""))
    return listed


def _look_up(request: Message, key: str) -> object:
    """A slash is part of a key, or else steps into a nested map."""
    if key in request:
        return request[key]
    node: object = request
    for part in key.split("/"):
        node = node.get(part, _NOTHING) if isinstance(node, dict) else _NOTHING
    return node
