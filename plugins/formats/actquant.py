"""The folder of preprocessed inputs that ActQuant's Fisher scripts read: one `.npy` per key."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.format import Format, Place, Reader
from calib.contracts.sample import Sample
from calib.plugins.formats.columns import HEADER_BYTES, append_column, column_reader, finish_column

if TYPE_CHECKING:
    import pyarrow as pa

_PAD_ID = 32000
_FILES = {"actions": "oft_gt.npy"}
_SUITES = {
    "libero_spatial_no_noops": "spatial",
    "libero_object_no_noops": "object",
    "libero_goal_no_noops": "goal",
    "libero_10_no_noops": "long",
}
_CAMERA_ORDER = ["base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb"]


class ActQuant(Format):
    label = "actquant_calib_dir"
    holds = ("inputs",)

    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> Iterator[Path]:
        samples = [_from_raw(sample) if "pictures" in sample else sample for sample in samples]
        for key in samples[0]:
            # Ids wait in a scratch file, because they are padded to the longest of the set.
            path = _file(place, ".input_ids" if key == "input_ids" else key)
            yield from append_column(path, [sample[key] for sample in samples])

    def header_size(self, place: Place, path: Path) -> int:
        return HEADER_BYTES if path.suffix == ".npy" else 0

    def finish(self, place: Place, frames: "pa.Table", metadata: Mapping[str, Any]) -> Any:
        keys = {name: key for key, name in _FILES.items()}
        files = sorted(place.folder.glob("[!.]*.npy"))
        for path in files:
            if finish_column(path, place.count) is not None:
                raise CalibError(f"The shapes in {path.name} differ. Make a set from each dataset.")
        storage = {"arrays": [keys.get(path.name, path.stem) for path in files]}
        about = {"total_frames": place.count, "suites": _suites(frames)}
        if _file(place, ".input_ids").exists():
            _pad_ids(place)
            storage["arrays"].append("input_ids")
            layout = (metadata["provenance"].get("model") or {}).get("layout", {})
            about["has_proprio"] = layout.get("proprio", "proprio" in storage["arrays"])
        else:
            prompts = [task.lower().strip() for task in frames["task"].to_pylist()]
            (place.folder / "prompts.json").write_text(json.dumps(prompts, indent=2))
            about |= _raw_input_facts(place, metadata["provenance"])
        (place.folder / "metadata.json").write_text(json.dumps(about, indent=2))
        return storage

    def reader(self, place: Place, storage: Any) -> Reader:
        columns = {key: column_reader(_file(place, key), place.count) for key in storage["arrays"]}
        mask = (
            column_reader(_file(place, "attention_mask"), place.count)
            if "input_ids" in columns
            else None
        )

        def read(index: int) -> Sample:
            sample = {key: column(index) for key, column in columns.items()}
            return sample | ({"input_ids": sample["input_ids"][mask(index)]} if mask else {})

        return read

    def claims(self, name: str) -> list[str]:
        return ["metadata.json", "pixel_values.npy"]


def _file(place: Place, key: str) -> Path:
    return replace(place, name="").file(_FILES.get(key, f"{key}.npy"))


def _from_raw(sample: Sample) -> Sample:
    """Raw inputs under ActQuant's names. The camera that its reader masks out is all zeros."""
    pictures = sample["pictures"]
    if len(pictures) != len(_CAMERA_ORDER) - 1:
        raise CalibError(
            f"ActQuant reads two cameras for pi0.5, not {len(pictures)}. "
            "Choose them with dataset.cameras=[MAIN,WRIST]."
        )
    pixels = np.concatenate([pictures, np.zeros_like(pictures[:1])])
    return {"pixel_values": pixels, "state": sample["state"], "gt_actions": sample["raw_actions"]}


def _pad_ids(place: Place) -> None:
    scratch = _file(place, ".input_ids")
    read = column_reader(scratch, place.count, finish_column(scratch, place.count))
    rows = [np.array(read(index)) for index in range(place.count)]
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, _PAD_ID, np.int32)
    ids[mask] = np.concatenate(rows)
    np.save(_file(place, "input_ids"), ids)
    np.save(_file(place, "attention_mask"), mask)


def _suites(frames: "pa.Table") -> list[dict[str, Any]]:
    suites = []
    for dataset, rows in groupby(frames.to_pylist(), lambda row: row["dataset"]):
        runs = [list(run) for _, run in groupby(rows, lambda row: row["episode"])]
        suites.append(
            {
                "suite": _SUITES.get(dataset, dataset),
                "dataset": dataset,
                "num_episodes": len(runs),
                "num_frames": sum(map(len, runs)),
                "episodes": [{"task": run[0]["task"], "num_frames": len(run)} for run in runs],
            }
        )
    return suites


def _raw_input_facts(place: Place, provenance: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of `metadata.json` that only pi0.5's folder has."""
    pixels, state, actions = (
        np.load(_file(place, key), mmap_mode="r") for key in ("pixel_values", "state", "gt_actions")
    )
    return {
        "action_horizon": actions.shape[1],
        "image_size": pixels.shape[2],
        "state_dim": state.shape[1],
        "action_dim": actions.shape[2],
        "n_cameras": pixels.shape[1],
        "camera_order": _CAMERA_ORDER,
        "right_wrist_is_zeros": not pixels[0, -1].any(),
        "seed": provenance.get("config", {}).get("seed"),
        "data_dir": provenance["datasets"][0]["location"],
    }
