"""Checks a set's files against the sizes and checksums that it records."""

from pathlib import Path

from calib.base.errors import DamagedDataError
from calib.files.sealed import file_problem
from calib.sets.metadata import RESTORE, read_metadata


def find_damage(metadata_path: Path) -> list[str]:
    """One line for each file that is not as it was written."""
    try:
        files = read_metadata(metadata_path).files
    except DamagedDataError as error:
        return [str(error)]
    found = (file_problem(metadata_path.with_name(n), f.size, f.xxh3_128) for n, f in files.items())
    return list(filter(None, found))


def require_intact(metadata_path: Path) -> None:
    if problems := find_damage(metadata_path):
        raise DamagedDataError("\n".join([*problems, RESTORE]))
