"""The original script's files, and one more `.npy` for each other array of a sample."""

import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.format import Format, Place, Reader
from calib.contracts.sample import Sample
from calib.files.documents import read_json
from calib.plugins.formats import openvla_calib
from calib.plugins.formats.columns import (
    HEADER_BYTES,
    append_column,
    column_reader,
    finish_column,
    log_shapes,
    logged_shapes,
)
from calib.sets.metadata import Lengths

if TYPE_CHECKING:
    import pyarrow as pa

_ORIGINAL_FILES = {"targets": "_targets.npy", "actions": "_oft_targets.npy"}
_HSIC_ACTIONS = "_oft_gt.npy"
_SHAPES = "_shapes.npz"


class Bin(Format):
    label = "openvla_oft_calibration"
    version = openvla_calib.VERSION
    holds = ("embeddings", "targets")
    widens = True

    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> Iterator[Path]:
        for key in {key for sample in samples for key in sample}:
            arrays = [sample[key] for sample in samples if key in sample]
            if key == "inputs_embeds":
                openvla_calib.append_frames(place.file(".bin"), place.count, arrays)
                yield from (place.file(".bin"), log_shapes(place.file(".bin"), arrays))
            else:
                yield from append_column(_column(place, key), arrays)

    def header_size(self, place: Place, path: Path) -> int:
        return {".bin": openvla_calib.index_size(place.count), ".npy": HEADER_BYTES}.get(
            path.suffix, 0
        )

    def finish(self, place: Place, frames: "pa.Table", metadata: Mapping[str, Any]) -> Any:
        keys = {suffix: key for key, suffix in _ORIGINAL_FILES.items()}
        shapes = {}
        for path in sorted(place.folder.glob("[!.]*.npy")):
            suffix = path.name.removeprefix(place.name)
            shapes[keys.get(suffix, suffix[1:-4])] = finish_column(path, place.count)
        if ragged := {key: value for key, value in shapes.items() if value is not None}:
            np.savez(place.file(_SHAPES), allow_pickle=False, **ragged)
        if "actions" in shapes:
            shutil.copyfile(_column(place, "actions"), place.file(_HSIC_ACTIONS))
        if embeddings := place.file(".bin").exists():
            _, rows, widths = zip(*logged_shapes(place.file(".bin")), strict=True)
            if len(rows) != place.count or len(set(widths)) > 1:
                raise CalibError("Not all samples have rows of one width. Use format=safetensors.")
            openvla_calib.write_index(place.file(".bin"), rows, widths[0])
        return {"embeddings": embeddings, "arrays": list(shapes), "ragged": list(ragged)}

    def reader(self, place: Place, storage: Any) -> Reader:
        shapes = {}
        if storage["ragged"]:
            with place.file(_SHAPES).open("rb") as file, np.load(file) as archive:
                shapes = {key: archive[key] for key in storage["ragged"]}
        readers = (
            {"inputs_embeds": openvla_calib.FrameFile(place.file(".bin")).__getitem__}
            if storage["embeddings"]
            else {}
        )
        columns = {
            k: column_reader(_column(place, k), place.count, shapes.get(k))
            for k in storage["arrays"]
        }
        return lambda index: {key: read(index) for key, read in (readers | columns).items()}

    def claims(self, name: str) -> list[str]:
        return [name + suffix for suffix in (".bin", _HSIC_ACTIONS, *_ORIGINAL_FILES.values())]

    def adopt(self, path: Path) -> tuple[Place, dict[str, Any]] | None:
        """A `.bin` from the original script, with whichever of its three companions are there."""
        found = [
            file
            for file in (path if path.is_dir() else path.parent).glob("[!.]*.bin")
            if path.is_dir() or path.name in (f"{file.stem}.json", *self.claims(file.stem))
        ]
        if len(found) != 1 or not (found[0] == path or _has_magic(found[0])):
            return None
        index = openvla_calib.FrameFile(found[0])
        place = Place(found[0].parent, found[0].stem, len(index.rows))
        arrays = [key for key in _ORIGINAL_FILES if _column(place, key).is_file()]
        files = [found[0], *(_column(place, key) for key in arrays)]
        for file in files[1:]:
            _require_rows(file, place.count)
        summary = read_json(place.file(".json")) if place.file(".json").is_file() else {}
        rows = index.rows.tolist()
        storage = {"embeddings": True, "arrays": arrays, "ragged": [], "rows": rows}
        return place, {
            "format": self.label,
            "version": self.version,
            "num_frames": place.count,
            "hidden_dim": index.width,
            **{key: summary.get(key) for key in ("dataset", "model", "num_episodes")},
            "sequence_length_stats": Lengths.of(rows).as_dict(),
            "set": {"content": "embeddings", "storage": storage},
            "files": {file.name: {"size": file.stat().st_size} for file in files},
        }


def _column(place: Place, key: str) -> Path:
    return place.file(_ORIGINAL_FILES.get(key, f"_{key}.npy"))


def _has_magic(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(openvla_calib.MAGIC)) == openvla_calib.MAGIC


def _require_rows(path: Path, count: int) -> None:
    try:
        column_reader(path, count)
    except DamagedDataError as error:
        raise DamagedDataError(f"{error} Or remove it, to use the embeddings alone.") from None
