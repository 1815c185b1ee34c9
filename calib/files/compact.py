"""A compact policy as stored data: its manifest, and the tensors that it lists.

docs/formats.md describes the folder.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NoReturn

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

from calib.base.errors import CalibError, DamagedDataError
from calib.files.arrays import Array, StoredArray
from calib.files.sealed import (
    SEAL,
    FileRecord,
    read_sealed,
    require_version,
    validated,
    write_sealed,
)

MANIFEST = "compact.json"
BASE = "base/"
"""The subfolder for the files that came from the backbone's checkpoint."""
MODEL_CONFIG = "model_config.json"
"""The model's own config.json, in an ONNX policy whose config.json is for LeRobot."""
VERSION = 1
ONNX_FORMAT = "calib_onnx_policy"
W8A8, ROTATED = "W8A8", "W8A8_R"
"""The types whose layers round their inputs too."""
INPUT_FORM = ".input_form"
"""Added to the name of a W8A8 matrix, this names the tensor beside it that forms its input."""
_FIX = "Restore the policy, or quantize it again."
_Name = Annotated[str, Field(pattern=r"^([^./\\:\x00-\x1f][^/\\:\x00-\x1f]*/?)+$", max_length=255)]


class _Record(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class TensorRecord(_Record):
    file: _Name
    shape: tuple[NonNegativeInt, ...]
    type: str | None = None
    """The ggml type of a packed matrix. Any other tensor is as the original stored it."""


class OnnxFiles(_Record):
    graphs: dict[str, _Name]
    """The file of each stage."""
    weights: _Name
    types: dict[str, str]
    table: str
    """Which of those is the token table."""


class Manifest(_Record):
    format: str = "calib_compact_policy"
    version: int = VERSION
    model: dict[str, Any]
    """The plugin and the options that it was calibrated with."""
    provenance: dict[str, Any]
    attached: dict[str, str] = {}
    """The modules that the original kept in files of their own."""
    tensors: dict[str, TensorRecord]
    unread: dict[str, tuple[NonNegativeInt, ...]]
    """The shapes of the original's tensors that are left out."""
    files: dict[_Name, FileRecord]
    onnx: OnnxFiles | None = None
    """For an ONNX policy. The tensors that went into its graphs are among `unread`."""

    @property
    def size(self) -> int:
        """The bytes of all the files that it lists."""
        return sum(file.size for file in self.files.values())

    @property
    def types(self) -> dict[str, str]:
        """The type of each matrix that was rounded."""
        packed = {name: record.type for name, record in self.tensors.items() if record.type}
        return self.onnx.types if self.onnx else packed

    def require_intact(self, paths: Mapping[str, Path]) -> None:
        found = (self.files[name].damage(path) for name, path in paths.items())
        if problems := list(filter(None, found)):
            raise DamagedDataError("\n".join([*problems, _FIX]))


@dataclass(frozen=True)
class PackedArray(StoredArray):
    """A matrix in ggml's blocks. `shape` is the matrix's, without any padding."""

    kind: str
    packed: StoredArray
    input_form: StoredArray | None = None

    @property
    def nbytes(self) -> int:
        return self.packed.nbytes + (self.input_form.nbytes if self.input_form else 0)

    def blocks(self) -> Array:
        """uint8 [rows, bytes in a row]."""
        return self.packed.read()

    def check(self) -> NoReturn:
        raise CalibError(
            f"{self.path.parent} is a compact policy, whose packed weights this model cannot read. "
            "Use its original, or the result of target=checkpoint."
        )


@dataclass(frozen=True)
class UnreadArray(StoredArray):
    """A tensor of the original that acting never reads. Only its shape was kept."""

    @property
    def nbytes(self) -> int:
        return 0

    def check(self) -> NoReturn:
        raise CalibError(
            f"{self.path} is a quantized policy, which holds only what it needs to act, and this "
            "needs other weights. Use its original, with the options that it was made with."
        )


def as_listed(find: Callable[[str], StoredArray], name: str, record: TensorRecord) -> StoredArray:
    """`find` gives the tensors of the record's file, by their names."""
    stored, kind = find(name), record.type
    if kind is None:
        return stored
    form = find(name + INPUT_FORM) if kind in (W8A8, ROTATED) else None
    return PackedArray(stored.path, stored.offset, stored.dtype, record.shape, kind, stored, form)


def find_manifest(path: Path) -> Path | None:
    """The manifest in a folder, in that folder's `policy/`, or beside a file."""
    folders = (path, path / "policy") if path.is_dir() else (path.parent,)
    return next((f / MANIFEST for f in folders if (f / MANIFEST).is_file()), None)


def read_manifest(path: Path) -> Manifest:
    stated = read_sealed(path, _FIX)
    del stated[SEAL]
    require_version(path, stated.get("version"), VERSION)
    return validated(Manifest, stated, path, _FIX)


def write_manifest(path: Path, manifest: Manifest) -> None:
    write_sealed(
        path, manifest.model_dump(mode="json", exclude=None if manifest.onnx else {"onnx"})
    )


def verify_compact(folder: Path) -> Manifest:
    """The manifest, provided that every file is as it was written."""
    manifest = read_manifest(folder / MANIFEST)
    manifest.require_intact({name: folder / name for name in manifest.files})
    return manifest
