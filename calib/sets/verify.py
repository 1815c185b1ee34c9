"""Checks a set's files against the sizes and checksums that it records."""

from pathlib import Path

from calib.base.errors import DamagedDataError
from calib.files.fingerprints import checksum
from calib.sets.metadata import read_metadata


def find_damage(metadata_path: Path) -> list[str]:
    """One line for each file that is not as it was written."""
    try:
        files = read_metadata(metadata_path).files
    except DamagedDataError as error:
        return [str(error)]
    problems = []
    for name, expected in files.items():
        path = metadata_path.with_name(name)
        if problem := size_problem(path, expected.size):
            problems.append(problem)
        elif checksum(path) != expected.xxh3_128:
            problems.append(f"{path} does not match its checksum.")
    return problems


def size_problem(path: Path, expected: int) -> str | None:
    if not path.is_file():
        return f"{path} is missing."
    size = path.stat().st_size
    return None if size == expected else f"{path} has {size:,} bytes instead of {expected:,}."


def require_intact(metadata_path: Path) -> None:
    if problems := find_damage(metadata_path):
        raise DamagedDataError("\n".join([*problems, "Restore the set, or make it again."]))
