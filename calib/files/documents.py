"""JSON as people save it: with a byte-order mark, CRLF line ends or blank lines."""

import json
from pathlib import Path
from typing import Any

from calib.base import limits
from calib.base.errors import DamagedDataError


def read_text(path: Path) -> str:
    limits.require_within(path.stat().st_size, limits.DOCUMENT_BYTES, f"The size of {path}")
    data = path.read_bytes()
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise DamagedDataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(read_text(path), str(path))


def read_json_lines(path: Path) -> list[dict[str, Any]]:
    # Not splitlines(): it also splits at characters that a JSON string may contain.
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [parse_object(line, f"{path}, line {n},") for n, line in lines if line.strip()]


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
