"""Text files in UTF-8 and JSON files, with or without a byte-order mark and with any line ends."""

import json
from pathlib import Path
from typing import Any

from calib.base import limits
from calib.base.errors import DamagedDataError

_MOST_BAD_LINES = 100  # A file with more than these is of another kind, and not merely damaged.


def read_text(path: Path) -> str:
    try:
        return _within_limit(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DamagedDataError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    return parse_object(_within_limit(path).read_bytes(), str(path))


def read_json_lines(path: Path, damaged: list[str] | None = None) -> list[dict[str, Any]]:
    """An object from each line that is not blank. With `damaged`, bad lines are noted there."""
    objects = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        try:
            if line.strip():
                objects.append(parse_object(line, str(path)))
        except DamagedDataError:
            problem = f"{path}, line {number}, is not valid JSON with an object on each line."
            if damaged is None or len(damaged) >= _MOST_BAD_LINES:
                raise DamagedDataError(damaged[0] if damaged else problem) from None
            damaged.append(problem)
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


def _within_limit(path: Path) -> Path:
    limits.require_within(path.stat().st_size, limits.DOCUMENT_BYTES, f"The size of {path}")
    return path
