"""`<name>.json`: the original script's keys, then provenance and checksums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from calib.base import limits
from calib.contracts.sample import Content
from calib.files.documents import read_text
from calib.files.fingerprints import fingerprint
from calib.files.sealed import FileRecord, read_sealed, require_version, validated

SCHEMA = 1
FRAMES = "_frames.parquet"
REPORT = "_report.html"
RESTORE = "Restore the set, or make it again."
FileName = Annotated[str, Field(pattern=r"^[^./\\\x00-\x1f][^/\\\x00-\x1f]*$", max_length=255)]


class _Record(BaseModel):
    """The fields are in the file's order. Keys that a later calib adds are kept."""

    model_config = ConfigDict(strict=True, extra="allow", defer_build=True)

    def as_dict(self, without: set[str] | None = None) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_unset=True, exclude=without)


class CheckpointRecord(_Record):
    location: str
    commit: str | None
    fingerprint: str = ""
    files: dict[str, str]


class ModelRecord(_Record):
    plugin: str
    options: dict[str, Any]
    layout: dict[str, Any]
    checkpoint: CheckpointRecord | None
    base: CheckpointRecord | None


class EpisodeRecord(_Record):
    origin: str = ""
    length: int = 0
    idle_steps: list[int] = []
    fingerprint: str


class DatasetRecord(_Record):
    name: str
    location: str
    commit: str | None = None
    split: str
    reader: dict[str, Any] = {}
    """The `dataset.*` keys that open it again."""
    fingerprint: str
    total_episodes: int = 0
    fps: float | None = None
    convention: str | None = None
    orientation: str = "stored"
    bgr: list[str] = []
    """The cameras whose red and blue were swapped."""
    cameras: dict[str, str] = {}
    names: dict[str, list[str]] = {}
    """The names of the stored columns of the `state` and the `action`."""
    choices: dict[str, Any] = {}
    notes: list[str] = []
    left_out: dict[str, Any] = {}
    episodes: dict[str, EpisodeRecord]

    def fed_names(self, signal: str) -> list[str]:
        """The names of a signal's columns, in the order in which the samples hold them."""
        names = self.names.get(signal, [])
        order = self.choices.get(f"{signal}_columns", range(len(names)))
        # For GR00T, sets of earlier releases may list fewer names than there are columns.
        return [names[column] for column in order] if max(order, default=0) < len(names) else []


class Coverage(_Record):
    """How well a set covers the episodes that its sampler could take."""

    tasks: int
    possible_tasks: int
    state: float | None
    action: float | None
    duplicates: float | None


class Provenance(_Record):
    """How a set was made. One that was converted from the original script's has only `recipe`."""

    command: str = ""
    config: dict[str, Any] = {}
    recipe: str = ""
    """A hash of all that determines the samples. Stored sets fix the names of this and `rows`."""
    rows: str = ""
    """The same hash, leaving out the device, dtype, batch size and format."""
    runtime: dict[str, Any] | None = None
    model: ModelRecord | None = None
    datasets: list[DatasetRecord] = []
    coverage: Coverage | None = None
    warnings: list[str] = []
    """Faults in the data."""
    advice: list[str] = []
    """How the choice of frames could be better."""
    versions: dict[str, str | None] = {}
    merged_from: list[dict[str, Any]] = []


class Lengths(_Record):
    min: int
    max: int
    mean: float

    @classmethod
    def of(cls, lengths: Sequence[int]) -> "Lengths":
        return cls(min=min(lengths), max=max(lengths), mean=sum(lengths) / len(lengths))


class SetRecord(_Record):
    version: int = Field(SCHEMA, alias="schema")
    name: FileName
    id: str = ""
    format: str
    content: Content
    storage: Any


class Metadata(_Record):
    """A set from the original script has no id, no provenance and no checksums."""

    format: str = ""
    version: int = 1
    num_frames: Annotated[int, Field(ge=1, le=limits.SAMPLES)]
    hidden_dim: Annotated[int, Field(ge=0, le=limits.WIDTH)]
    dataset: str | None
    model: str | None
    num_episodes: int | None
    sequence_length_stats: Lengths
    provenance: Provenance = Field(default_factory=Provenance)
    set: SetRecord
    files: dict[FileName, FileRecord]

    @property
    def size(self) -> int:
        """The total size of the files, in bytes."""
        return sum(file.size for file in self.files.values())

    @property
    def artifact_name(self) -> str:
        """The set's name in W&B.

        A default name is the same for every checkpoint of a family, so it gets the checkpoint's
        fingerprint. A name that the user or a preset chose is kept.
        """
        made = self.provenance
        checkpoint = made.model.checkpoint if made.model else None
        if checkpoint is None or made.config.get("name", self.set.name) is not None:
            return self.set.name
        return f"{self.set.name[:119]}-{checkpoint.fingerprint[:8]}"


@dataclass(frozen=True)
class Origin:
    """The part of the metadata that the maker of a set supplies."""

    hidden_dim: int
    dataset: str | None
    model: str | None
    provenance: Provenance
    num_episodes: int | None = None
    """The number of episodes, for a set whose frames table does not record them."""


def set_id(content_hash: str, format_name: str, name: str) -> str:
    """The hash of all that determines a set's bytes."""
    return fingerprint(content_hash, format_name, name)[:12]


def read_metadata(path: Path) -> Metadata:
    metadata = read_sealed(path, RESTORE)
    schema = metadata["set"].get("schema") if isinstance(metadata.get("set"), dict) else None
    require_version(path, schema, SCHEMA)
    return parse_metadata(metadata, path)


def parse_metadata(metadata: Mapping[str, Any], path: Path) -> Metadata:
    return validated(Metadata, metadata, path, RESTORE)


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
    text = read_text(path) if b'"format"' in head else ""
    return '"provenance"' in text and '"sequence_length_stats"' in text
