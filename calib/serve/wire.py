"""Messages as bytes: openpi's msgpack, and the JSON of `json-numpy`.

Arrays hold numbers, or one text. Any other becomes an `Unreadable`, which fails a request only if
its key is used.
"""

import codecs
import json
import math
import re
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, TypeVar

import msgpack
import numpy as np
import pybase64
import pydantic_core

from calib.base.errors import CalibError, first_line
from calib.files.arrays import Array

Message = dict[Any, Any]
Container = TypeVar("Container", bound=Sized)

_MOST_VALUES = 2**14
_MOST_AXES = 8
_NUMERIC = {
    dtype.newbyteorder(order).str: dtype.newbyteorder(order)
    for dtype in map(np.dtype, "?bhiqBHIQefd")
    for order in ("<", ">")
}
_TEXT = re.compile(r"(<U|>U|\|S)([0-9]{1,9})")
_ENCODINGS = {"<U": "utf-32-le", ">U": "utf-32-be"}


@dataclass(frozen=True)
class Unreadable:
    reason: str
    """The end of a sentence that begins with the key's name."""


def from_msgpack(data: bytes | str, most_values: int = _MOST_VALUES) -> Message:
    if isinstance(data, str):
        raise CalibError("The request is text. Send a binary message of msgpack.")
    values = 0

    def counted(container: Container) -> Container:
        nonlocal values
        _require_few(values := values + len(container), most_values)
        return container

    try:
        request = msgpack.unpackb(
            data,
            list_hook=counted,
            object_hook=lambda fields: _openpi_value(counted(fields)),
            max_array_len=most_values,
            max_map_len=most_values,
            strict_map_key=False,
        )
    except (ValueError, TypeError, RecursionError) as error:
        raise CalibError(
            f"The request cannot be read as msgpack: {first_line(error):.100} "
            "Pack it with openpi_client.msgpack_numpy."
        ) from None
    return _require_map(request)


def to_msgpack(message: Message) -> bytes:
    return bytes(msgpack.packb(message, default=_openpi_fields))


def from_json(data: bytes, most_values: int = _MOST_VALUES) -> Message:
    """This avoids the standard library's JSON and base64, which take 3 ms for two small images."""
    codes = np.frombuffer(data, np.uint8)
    _require_few(sum(int(np.count_nonzero(codes == mark)) for mark in b",[{"), most_values)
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
        return fields.get(b"data")
    if b"nd" in fields:
        return Unreadable(
            "is in the format of the msgpack-numpy package, which is not openpi's. "
            "Pack it with openpi_client.msgpack_numpy."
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
    try:
        data = pybase64.b64decode(node["__numpy__"], validate=True)
    except (ValueError, TypeError):
        return Unreadable("has data that is not base64. Encode it with json_numpy.")
    return _array(data, node.get("dtype"), node.get("shape"))


def _json_fields(value: Array) -> Message:
    text = pybase64.b64encode_as_string(value.tobytes())
    return {"__numpy__": text, "dtype": value.dtype.str, "shape": value.shape}


def _array(data: object, name: object, shape: object) -> Any:
    """An array without axes becomes a plain number, and an array of one text becomes that text."""
    text = _TEXT.fullmatch(name) if isinstance(name, str) else None
    if not (text or (isinstance(name, str) and name in _NUMERIC)):
        return Unreadable(
            f"has the dtype {name!r:.40}. Send only booleans, integers, floats and text, named as "
            "`array.dtype.str` does, such as '|u1' or '<f4'."
        )
    itemsize = int(text[2]) * (4 if "U" in text[1] else 1) if text else _NUMERIC[str(name)].itemsize
    if not (
        isinstance(data, bytes)
        and isinstance(shape, list)
        and len(shape) <= _MOST_AXES
        and all(type(size) is int and 0 <= size < 2**31 for size in shape)
        and math.prod(filter(None, shape)) < 2**31
        and len(data) == math.prod(shape) * itemsize
    ):
        return Unreadable(
            f"has data that does not fit its dtype {name} and its shape {shape!r:.60}. "
            "Send all of its bytes, in C order."
        )
    if text:
        return _text(data, _ENCODINGS.get(text[1], "utf-8"), math.prod(shape))
    array = np.frombuffer(data, _NUMERIC[str(name)]).reshape(shape)
    return array if array.ndim else array.item()


def _text(data: bytes, encoding: str, count: int) -> str | Unreadable:
    if count != 1:
        return Unreadable(f"holds {count} texts. Send one.")
    try:
        return data.decode(encoding).rstrip("\0")  # NumPy pads a text with zeros.
    except UnicodeDecodeError:
        return Unreadable(f"is not {encoding.upper()}. Send it as text.")


def _require_few(values: int, most: int) -> None:
    if values >= most:
        raise CalibError(
            f"The request has over {most:,} separate values. Send images as NumPy arrays, or "
            "raise max_message_mb."
        )


def _require_map(request: object) -> Message:
    if not isinstance(request, dict):
        raise CalibError(
            f"The request is of type {type(request).__name__}. Send a map from keys to the "
            "images, the state and the prompt."
        )
    return request
