"""Where a policy came from: how it was quantized, and the name of the run that made it."""

import re
import shlex
from contextlib import suppress
from pathlib import Path, PurePath
from typing import Any

from calib.base.errors import CalibError
from calib.files.checkpoint import Checkpoint
from calib.files.documents import read_json
from calib.sets.metadata import metadata_files, read_metadata

_EXPANDED = "quantization.json"
_COMMON_FOLDERS = {"policy", "checkpoint", "checkpoints", "pretrained_model"}
_STEP = re.compile(r"last|(checkpoint-)?\d+")
_LONGEST_WORD = 48


def provenance_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """What a compact policy's manifest says of how it was made. It is empty for any other."""
    return checkpoint.compact.provenance if checkpoint.compact else {}


def provenance_of_weights(checkpoint: Checkpoint) -> dict[str, Any]:
    """Like `provenance_of`, but also for the expanded copy that `target=checkpoint` writes."""
    if checkpoint.compact or not checkpoint.source.has(_EXPANDED):
        return provenance_of(checkpoint)
    return dict(read_json(checkpoint.source.path(_EXPANDED)).get("provenance", {}))


def keys_given(provenance: dict[str, Any]) -> dict[str, str]:
    """The keys of the command that made the policy, with their values as they were typed."""
    words = (word.lstrip("+").partition("=") for word in shlex.split(provenance.get("command", "")))
    return {key: value for key, _, value in words}


def calibration_datasets(provenance: dict[str, Any]) -> list[dict[str, Any]]:
    """The datasets that a policy was calibrated on.

    Each has a `location` and a `fingerprint`. If they are known, `episodes` maps the number of each
    episode that was used to its fingerprint. calib 1.1 listed those only in the calibration set,
    which may still lie where it was.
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


def default_name(checkpoint: Checkpoint, place: str) -> str:
    """Name an evaluation after the run, since trainers give every result the same folder name."""
    words: list[str] = []
    for folder in reversed(PurePath(checkpoint.label).parts):
        if folder not in _COMMON_FOLDERS:
            words.insert(0, folder)
            if not _STEP.fullmatch(folder):
                break
    run, made = "_".join(words), provenance_of(checkpoint).get("name", "")
    texts = (run, "" if made in run else made, PurePath(place).name)
    safe = (re.sub(r"[^\w.-]+", "_", text).strip("._") for text in texts)
    return "_".join(text.encode()[:_LONGEST_WORD].decode(errors="ignore") for text in safe if text)
