"""JSON as people save it: with a byte-order mark, CRLF line ends or blank lines."""

import io
import json
import re
from pathlib import Path
from typing import Any

from calib.base import limits
from calib.base.errors import DamagedDataError

# Joined files bring their byte-order marks along, and DOS tools end one with Ctrl-Z.
_BETWEEN_OBJECTS = re.compile(r"[\s\ufeff\x1a]*")
_BAD_LINES = 100  # A file with more is of another kind.


def read_text(path: Path) -> str:
    limits.require_within(path.stat().st_size, limits.DOCUMENT_BYTES, f"The size of {path}")
    data = path.read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        raise DamagedDataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))


def read_json_lines(path: Path, damaged: list[str] | None = None) -> list[dict[str, Any]]:
    """Objects may span lines, or stand in a list. With `damaged`, bad lines are noted there."""
    text, decoder = read_text(path), json.JSONDecoder()
    objects, position, line, counted = [], 0, 1, 0
    while (start := _BETWEEN_OBJECTS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        try:
            document, position = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            document = None
        found = document if isinstance(document, list) else [document]
        if all(isinstance(item, dict) for item in found):
            objects += found
            continue
        line, counted = line + text.count("\n", counted, start), start
        problem = f"{path}, line {line}, is not valid JSON with an object on each line."
        if damaged is None or len(damaged) >= _BAD_LINES:
            raise DamagedDataError(problem if damaged is None else damaged[0])
        damaged.append(problem)
        position = text.find("\n", start) + 1 or len(text)
    return objects


def parse_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        document = json.loads(text)
    except ValueError as error:
        raise DamagedDataError(f"{where} is not valid JSON ({error}).") from None
    except RecursionError:
        raise DamagedDataError(f"{where} is nested too deeply.") from None
    if not isinstance(document, dict):
        raise DamagedDataError(f"{where} should hold a JSON object.")
    return document
