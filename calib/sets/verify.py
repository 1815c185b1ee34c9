"""Checks a set's files against the sizes and checksums that it records."""

from pathlib import Path

from calib.base.errors import DamagedDataError
from calib.sets.metadata import RESTORE, read_metadata


def find_damage(metadata_path: Path) -> list[str]:
    """One line for each file that is not as it was written."""
    try:
        files = read_metadata(metadata_path).files
    except DamagedDataError as error:
        return [str(error)]
    found = (file.damage(metadata_path.with_name(name)) for name, file in files.items())
    return list(filter(None, found))


def require_intact(metadata_path: Path | None) -> None:
    """A set from the original script has no metadata of calib's, and so nothing to check."""
    if metadata_path and (problems := find_damage(metadata_path)):
        raise DamagedDataError("\n".join([*problems, RESTORE]))
