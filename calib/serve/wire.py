"""Messages as bytes: openpi's msgpack, and the JSON of `json-numpy`. Arrays hold numbers only."""

import codecs
import json
import math
from collections.abc import Sized
from typing import Any, TypeVar

import msgpack
import numpy as np
import pybase64
import pydantic_core

from calib.base.errors import CalibError, first_line
from calib.files.arrays import Array

Message = dict[Any, Any]
Container = TypeVar("Container", bound=Sized)

_MOST_VALUES = 2**14  # outside arrays. Decoded, a value takes up to 60 times its bytes.
_MOST_AXES = 8
_NUMERIC = {
    dtype.newbyteorder(order).str: dtype.newbyteorder(order)
    for dtype in map(np.dtype, "?bhiqBHIQefd")
    for order in ("<", ">")
}


def from_msgpack(data: bytes | str) -> Message:
    if isinstance(data, str):
        raise CalibError("The request is text. Send a binary message of msgpack.")
    values = 0

    def counted(container: Container) -> Container:
        nonlocal values
        _require_few(values := values + len(container))
        return container

    try:
        request = msgpack.unpackb(
            data,
            list_hook=counted,
            object_hook=lambda fields: _openpi_value(counted(fields)),
            max_array_len=_MOST_VALUES,
            max_map_len=_MOST_VALUES,
        )
    except (ValueError, RecursionError) as error:
        raise CalibError(
            f"The request cannot be read as msgpack: {first_line(error):.100} "
            "Pack it with openpi_client.msgpack_numpy."
        ) from None
    return _require_map(request)


def to_msgpack(message: Message) -> bytes:
    return bytes(msgpack.packb(message, default=_openpi_fields))


def from_json(data: bytes) -> Message:
    """The standard library's JSON and base64 would take 3 ms for two small images."""
    codes = np.frombuffer(data, np.uint8)
    _require_few(sum(int(np.count_nonzero(codes == mark)) for mark in b",[{"))
    try:
        request = _json_value(pydantic_core.from_json(data.removeprefix(codecs.BOM_UTF8)))
    except ValueError as error:
        raise CalibError(
            f"The request cannot be read as JSON: {first_line(error):.100} "
            "Encode it with json_numpy."
        ) from None
    return _require_map(request)


def to_json(value: object) -> str:
    return json.dumps(value, default=_json_fields)


def _openpi_value(fields: Message) -> Any:
    if b"__ndarray__" in fields:
        return _array(fields.get(b"data"), fields.get(b"dtype"), fields.get(b"shape"))
    if b"__npgeneric__" in fields:
        _numeric(fields.get(b"dtype"))
        if not isinstance(value := fields.get(b"data"), int | float):
            raise CalibError("A scalar of the request holds no number. Send only numbers.")
        return value
    if b"nd" in fields:
        raise CalibError(
            "An array of the request is in the format of the msgpack-numpy package, which is "
            "not openpi's. Pack it with openpi_client.msgpack_numpy."
        )
    return fields


def _openpi_fields(value: Array | np.generic) -> Message:
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    form = {b"dtype": value.dtype.str, b"shape": value.shape}
    return {b"__ndarray__": True, b"data": value.tobytes(), **form}


def _json_value(node: object) -> Any:
    if isinstance(node, list):
        return [_json_value(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "__numpy__" not in node:
        return {key: _json_value(value) for key, value in node.items()}
    text = node["__numpy__"]
    data = pybase64.b64decode(text, validate=True) if isinstance(text, str) else None
    array = _array(data, node.get("dtype"), node.get("shape"))
    return array if array.ndim else array.item()


def _json_fields(value: Array) -> Message:
    text = pybase64.b64encode_as_string(value.tobytes())
    return {"__numpy__": text, "dtype": value.dtype.str, "shape": value.shape}


def _numeric(name: object) -> np.dtype[Any]:
    if not isinstance(name, str) or name not in _NUMERIC:
        raise CalibError(
            f"An array of the request has the dtype {name!r:.40}. Send only booleans, integers "
            "and floats, named as `array.dtype.str` does, such as '|u1' or '<f4'."
        )
    return _NUMERIC[name]


def _array(data: object, name: object, shape: object) -> Array:
    dtype = _numeric(name)
    if not (
        isinstance(data, bytes)
        and isinstance(shape, list)
        and len(shape) <= _MOST_AXES
        and all(type(size) is int and 0 <= size < 2**31 for size in shape)
        and len(data) == math.prod(shape) * dtype.itemsize
    ):
        raise CalibError(
            f"The data of an array of the request does not fit its dtype {name} and its shape "
            f"{shape!r:.60}. Send all of its bytes, in C order."
        )
    return np.frombuffer(data, dtype).reshape(shape)


def _require_few(values: int) -> None:
    if values >= _MOST_VALUES:
        raise CalibError(
            f"The request has over {_MOST_VALUES:,} separate values. Send images as NumPy arrays."
        )


def _require_map(request: object) -> Message:
    if not isinstance(request, dict):
        raise CalibError(
            f"The request is of type {type(request).__name__}. Send a map from keys to the "
            "images, the state and the prompt."
        )
    return request
