"""A JSON index that lists files with their checksums, and has a checksum of its own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from calib.base.errors import DamagedDataError
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint

SEAL = "checksum"
M = TypeVar("M", bound=BaseModel)


def sealed(index: Mapping[str, Any]) -> dict[str, Any]:
    return {**index, SEAL: fingerprint({key: index[key] for key in index if key != SEAL})}


def read_sealed(path: Path, fix: str) -> dict[str, Any]:
    index = read_json(path)
    if index.get(SEAL) != sealed(index)[SEAL]:
        raise DamagedDataError(
            f"{path} does not match its own checksum: it was edited or damaged. {fix}"
        )
    return index


def validated(shape: type[M], index: Mapping[str, Any], path: Path, fix: str) -> M:
    try:
        return shape.model_validate(index)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise DamagedDataError(f"{path} has a bad '{key}': {problem['msg']}. {fix}") from None


def size_problem(path: Path, size: int) -> str | None:
    if not path.is_file():
        return f"{path} is missing."
    found = path.stat().st_size
    return None if found == size else f"{path} has {found:,} bytes instead of {size:,}."


def file_problem(path: Path, size: int, xxh3_128: str) -> str | None:
    """How a listed file differs from what was written."""
    if problem := size_problem(path, size):
        return problem
    return None if checksum(path) == xxh3_128 else f"{path} does not match its checksum."
