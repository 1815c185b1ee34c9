"""What all manifests share. A manifest is a JSON file that lists a result's other files with their
checksums. It is *sealed* with a checksum of its own content, so that an edit shows."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import read_json
from calib.files.fingerprints import checksum, fingerprint

SEAL = "checksum"
M = TypeVar("M", bound=BaseModel)


class FileRecord(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    size: int
    xxh3_128: str = ""

    @classmethod
    def of(cls, path: Path) -> Self:
        return cls(size=path.stat().st_size, xxh3_128=checksum(path))

    def damage(self, path: Path) -> str | None:
        """How the file at `path` differs from what was written, if it does."""
        if problem := size_problem(path, self.size):
            return problem
        return None if checksum(path) == self.xxh3_128 else f"{path} does not match its checksum."


def size_problem(path: Path, size: int) -> str | None:
    if not path.is_file():
        return f"{path} is missing."
    found = path.stat().st_size
    return None if found == size else f"{path} has {found:,} bytes instead of {size:,}."


def write_sealed(path: Path, document: Mapping[str, Any], indent: int = 1) -> None:
    # ASCII, so that readers need not know the encoding. No final newline, so that any cut shows.
    path.write_text(json.dumps({**document, SEAL: _seal(document)}, indent=indent), "ascii")


def read_sealed(path: Path, fix: str) -> dict[str, Any]:
    """`fix` tells the user what to do about a damaged file."""
    document = read_json(path)
    if not is_sealed(document):
        raise DamagedDataError(
            f"{path} does not match its own checksum: it was edited or damaged. {fix}"
        )
    return document


def is_sealed(document: Mapping[str, Any]) -> bool:
    return document.get(SEAL) == _seal(document)


def require_version(path: Path, found: object, known: int) -> None:
    if found != known:
        raise CalibError(f"{path} was written by a later calib (version {found}). Upgrade calib.")


def validated(shape: type[M], document: Mapping[str, Any], path: Path, fix: str) -> M:
    try:
        return shape.model_validate(document)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise DamagedDataError(f"{path} has a bad '{key}': {problem['msg']}. {fix}") from None


def _seal(document: Mapping[str, Any]) -> str:
    return fingerprint({key: value for key, value in document.items() if key != SEAL})
