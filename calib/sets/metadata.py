"""`<name>.json`: the original script's keys, then provenance and checksums."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.sample import Content
from calib.files.documents import read_json, read_text
from calib.files.fingerprints import fingerprint

if TYPE_CHECKING:
    import pyarrow as pa

SCHEMA = 1
FRAMES = "_frames.parquet"
REPORT = "_report.html"
FileName = Annotated[str, Field(pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]*$", max_length=255)]


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, defer_build=True)


class _File(_Strict):
    size: int
    xxh3_128: str


class _Set(_Strict):
    name: FileName
    id: str
    format: str
    content: Content
    storage: Any


class _Lengths(_Strict):
    min: int
    max: int
    mean: float


class _Checkpoint(_Strict):
    location: str
    commit: str | None
    files: dict[str, str]


class _Model(_Strict):
    plugin: str
    options: dict[str, Any]
    layout: dict[str, Any]
    checkpoint: _Checkpoint | None
    base: _Checkpoint | None


class _Episode(_Strict):
    fingerprint: str


class _Dataset(_Strict):
    name: str
    location: str
    split: str
    fingerprint: str
    episodes: dict[str, _Episode]


class _Provenance(_Strict):
    """A set that was converted from the original script's has only a recipe."""

    recipe: str
    config: dict[str, Any] = {}
    model: _Model | None = None
    datasets: list[_Dataset] = []
    warnings: list[str] = []


class _Metadata(_Strict):
    """The keys that calib itself reads back."""

    num_frames: Annotated[int, Field(ge=1, le=limits.SAMPLES)]
    num_episodes: int
    dataset: str | None
    model: str | None
    sequence_length_stats: _Lengths
    hidden_dim: Annotated[int, Field(ge=0, le=limits.WIDTH)]
    set: _Set
    provenance: _Provenance
    files: dict[FileName, _File]


def set_id(recipe: str, format_name: str, name: str) -> str:
    """The hash of all that determines a set's bytes."""
    return fingerprint(recipe, format_name, name)[:12]


def summarize(frames: "pa.Table") -> dict[str, Any]:
    """The original's keys that follow from the frames table."""
    lengths = frames["seq_len"].to_numpy()
    episodes = zip(frames["dataset"].to_pylist(), frames["episode"].to_pylist(), strict=True)
    return {
        "num_episodes": len(set(episodes)),
        "sequence_length_stats": {
            "min": int(lengths.min()),
            "max": int(lengths.max()),
            "mean": float(lengths.mean()),
        },
    }


def write_metadata(path: Path, metadata: Mapping[str, Any]) -> None:
    sealed = {**metadata, "checksum": _checksum(metadata)}
    # ASCII, so that readers need not know the encoding. No final newline, so that any cut shows.
    path.write_text(json.dumps(sealed, indent=2), encoding="ascii")


def read_metadata(path: Path) -> dict[str, Any]:
    metadata = read_json(path)
    schema = metadata["set"].get("schema") if isinstance(metadata.get("set"), dict) else None
    if metadata.get("checksum") != _checksum(metadata):
        raise DamagedDataError(
            f"{path} does not match its own checksum: it was edited or damaged. "
            "Restore it, or make the set again."
        )
    if schema != SCHEMA:
        raise CalibError(f"{path} was written by a later calib (schema {schema}). Upgrade calib.")
    try:
        _Metadata.model_validate(metadata)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(map(str, problem["loc"]))
        raise DamagedDataError(f"{path} has a bad '{key}': {problem['msg']}.") from None
    return metadata


def metadata_files(folder: Path) -> list[Path]:
    """The `<name>.json` of each set in a folder, also if it is damaged."""
    return sorted(filter(_is_metadata, folder.glob("*.json")))


def _is_metadata(path: Path) -> bool:
    if path.name.startswith("."):
        return False
    if path.with_name(path.stem + FRAMES).exists():
        return True
    with path.open("rb") as file:
        head = file.read(64)
    return b'"format"' in head and '"provenance"' in read_text(path)


def _checksum(metadata: Mapping[str, Any]) -> str:
    return fingerprint({key: value for key, value in metadata.items() if key != "checksum"})
