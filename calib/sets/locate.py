"""Finds the set that a folder or a file stands for."""

from os import PathLike
from pathlib import Path

from calib.base import registry
from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.base.paths import user_path
from calib.contracts.format import Format, Place
from calib.contracts.sample import Attention
from calib.files.sealed import size_problem
from calib.sets.calibration_set import CalibrationSet
from calib.sets.metadata import (
    FRAMES,
    REPORT,
    RESTORE,
    metadata_files,
    parse_metadata,
    read_metadata,
)
from calib.sets.writer import drafts


class NotASetError(CalibError):
    """Nothing at the location looks like a set, whole or damaged."""


def open_set(location: str | PathLike[str], attention: Attention | None = None) -> CalibrationSet:
    path = existing_path(location)
    if (metadata_path := find_metadata(path)) is None:
        return _adopt(path, attention)
    metadata = read_metadata(metadata_path)
    place = Place(metadata_path.parent, metadata.set.name, metadata.num_frames)
    for name, expected in metadata.files.items():
        problem = size_problem(place.folder / name, expected.size)
        if problem and not name.endswith(REPORT):
            raise DamagedDataError(f"{problem} {RESTORE}")
    samples = CalibrationSet(place, metadata, metadata_path, attention)
    if attention and samples.contradicts(attention):
        raise CalibError(f"{place.name} records another pattern. Leave out attention={attention}.")
    return samples


def existing_path(location: str | PathLike[str]) -> Path:
    path = user_path(location)
    if not path.exists():
        raise NotASetError(f"{location} does not exist. Give a set's folder, or one of its files.")
    return path


def find_metadata(path: Path) -> Path | None:
    """The `<name>.json` of the set in a folder, or of the set that a file belongs to."""
    folder = path if path.is_dir() else path.parent
    found = metadata_files(folder)
    if path.is_dir():
        if len(found) > 1:
            names = shortlist(p.name for p in found)
            raise CalibError(f"{path} holds several sets ({names}). Name one of their files.")
        return found[0] if found else None
    if path in found:
        return path
    for candidate in sorted(found, key=lambda p: len(p.name), reverse=True):
        try:
            if path.name in read_metadata(candidate).files:
                return candidate
        except DamagedDataError:
            if path.name.startswith(candidate.stem):
                return candidate
    return None


def _adopt(path: Path, attention: Attention | None) -> CalibrationSet:
    """Open a set that has no `<name>.json` from calib, such as the original script's `.bin`."""
    folder = path if path.is_dir() else path.parent
    for name in registry.names("format"):
        format: Format = registry.build("format", {"plugin": name})
        if (adopted := format.adopt(path)) and not adopted[0].file(FRAMES).exists():
            place, metadata = adopted
            if drafts(place):
                break
            metadata["set"] = {"name": place.name, "format": name, **metadata["set"]}
            return CalibrationSet(place, parse_metadata(metadata, path), None, attention)
    if any(folder.glob(".*.partial")):
        raise CalibError(f"The set in {folder} is unfinished. Run its command again to finish it.")
    if any(folder.glob(f"*{FRAMES}")):
        raise DamagedDataError(
            f"{path} is not listed by a <name>.json beside it. Restore that file."
        )
    raise NotASetError(f"{path} is not a set. Give a set's folder, or one of its files.")
