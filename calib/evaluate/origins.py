"""What a compact policy's manifest says of how it was made."""

import shlex
from contextlib import suppress
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.files.checkpoint import Checkpoint
from calib.sets.metadata import metadata_files, read_metadata


def provenance_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """It is empty for a checkpoint that is not a compact policy."""
    return checkpoint.compact.provenance if checkpoint.compact else {}


def keys_given(provenance: dict[str, Any]) -> dict[str, str]:
    """The keys of the command that made the policy, with their values as they were typed."""
    words = (word.lstrip("+").partition("=") for word in shlex.split(provenance.get("command", "")))
    return {key: value for key, _, value in words}


def calibration_datasets(provenance: dict[str, Any]) -> list[dict[str, Any]]:
    """Each with its `location`, its `fingerprint` and, if they are known, the `episodes` that were
    used, as a fingerprint for each number.

    calib 1.1 listed those only in the calibration set, which may still lie where it was.
    """
    described = provenance.get("set") or {}
    datasets = list(described.get("datasets", ()))
    if all("episodes" in dataset for dataset in datasets):
        return datasets
    for path in metadata_files(Path(described["location"])):
        with suppress(CalibError, OSError):
            if (metadata := read_metadata(path)).set.id == described["id"]:
                return [
                    {
                        "location": record.location,
                        "fingerprint": record.fingerprint,
                        "episodes": {n: one.fingerprint for n, one in record.episodes.items()},
                    }
                    for record in metadata.provenance.datasets
                ]
    return datasets
