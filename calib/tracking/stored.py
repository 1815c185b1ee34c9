"""A set or a compact policy, as files that travel together. One of them lists the others."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.base.errors import CalibError
from calib.files.compact import find_manifest, read_manifest, verify_compact
from calib.files.fingerprints import fingerprint
from calib.sets.locate import find_metadata, open_set
from calib.sets.metadata import read_metadata
from calib.sets.verify import require_intact


@dataclass(frozen=True)
class Stored:
    kind: str
    """The type of its W&B artifact."""
    noun: str
    name: str
    id: str
    index: Path
    files: list[str]
    """The names of all its files, relative to the index's folder. The index comes last."""
    size: int
    summary: dict[str, Any]
    """The index without its lists of files, episodes and tensors, which can be very long."""


def find_index(path: Path) -> Path | None:
    """The file that lists the set or the compact policy which a folder or a file stands for."""
    return find_metadata(path) or find_manifest(path)


def require_index(path: Path) -> Path:
    if (index := find_index(path)) is None:
        raise CalibError(
            f"{open_set(path).name} has no checksums. Run `calib convert` on it first."
        )
    return index


def is_policy(index: Path | None) -> bool:
    return index is not None and find_metadata(index) is None


def require_whole(index: Path) -> None:
    if is_policy(index):
        verify_compact(index.parent)
    else:
        require_intact(index)


def read_stored(index: Path) -> Stored:
    return _policy(index) if is_policy(index) else _set(index)


def _policy(index: Path) -> Stored:
    manifest = read_manifest(index)
    made = {k: v for k, v in manifest.provenance.items() if k not in ("allocation", "exceptions")}
    return Stored(
        kind="model",
        noun="policy",
        name=made.get("name") or made["family"],
        id=fingerprint(manifest.model_dump(include={"files", "model"}))[:16],
        index=index,
        files=[*manifest.files, index.name],
        size=manifest.size,
        summary=manifest.model_dump(include={"format", "version", "model"}) | {"provenance": made},
    )


def _set(index: Path) -> Stored:
    metadata = read_metadata(index)
    provenance = metadata.provenance.as_dict(without={"datasets"})
    datasets = [d.as_dict(without={"episodes", "left_out"}) for d in metadata.provenance.datasets]
    shortened = {
        "provenance": provenance | {"datasets": datasets},
        "set": metadata.set.as_dict(without={"storage"}),
    }
    return Stored(
        kind="calibration-set",
        noun="set",
        name=metadata.artifact_name,
        id=metadata.set.id,
        index=index,
        files=[*metadata.files, index.name],
        size=metadata.size,
        summary=metadata.as_dict(without={"files", "provenance"}) | shortened,
    )
