"""Writes a checkpoint's folder again with other values in it, in the layout that upstream reads."""

import json
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib.base.terminal import progress
from calib.contracts.tensor_index import TensorIndex
from calib.files import adapters
from calib.files.adapters import is_factor
from calib.files.arrays import ComputedArray, StoredArray
from calib.files.checkpoint import Checkpoint
from calib.files.model_folders import INDEX, WEIGHTS
from calib.files.publishing import require_space
from calib.files.weight_files import SUFFIXES, read_state_dict
from calib.policy.tensor_files import expanded_bytes, write_safetensors, write_state_dict

_CONFIG, _PARALLEL = "config.json", "module."


def placeless(tensors: TensorIndex, names: Iterable[str]) -> list[str]:
    """Those of a network's tensors that no file of the checkpoint has a place for."""
    saved = {name for held in _layout(tensors.checkpoint).values() for name, _ in held.values()}
    return [name for name in (tensors.saved_as(name)[0] for name in names) if name not in saved]


def write_checkpoint(
    tensors: TensorIndex,
    changed: Mapping[str, StoredArray],
    folder: Path,
    is_needed: Callable[[str], bool],
) -> None:
    """`changed` has the new values, by the network's names for them. `is_needed` says which files
    the policy reads besides its weights, since some of those look like weights."""
    checkpoint = tensors.checkpoint
    new, zeroed = _as_saved(tensors, changed)

    def written(name: str, stored: StoredArray) -> StoredArray:
        return _zeros_like(stored) if name in zeroed else new.get(name, stored)

    files = {
        file: {key: written(*saved) for key, saved in held.items()}
        for file, held in _layout(checkpoint).items()
    }
    size = sum(expanded_bytes(one) for held in files.values() for one in held.values())
    require_space([(folder, size)], "The checkpoint", "Write it to another disk.")
    with progress("Writing the checkpoint", sum(map(len, files.values())), "tensor") as bar:
        for file, held in files.items():
            write = write_state_dict if file in checkpoint.attached.values() else write_safetensors
            write(_place(folder, file), held, bar.update)
    # Copied, never linked: OFT writes into the folder that it loads.
    for name in _other_files(checkpoint, is_needed):
        shutil.copyfile(checkpoint.path(name), _place(folder, name))
    if (config := _config(checkpoint)).get("use_peft"):  # LeRobot would look for an adapter.
        (folder / _CONFIG).write_text(json.dumps(config | {"use_peft": False}, indent=4))
    shards = {f: held for f, held in files.items() if f not in checkpoint.attached.values()}
    if shards.keys() != {WEIGHTS}:
        _write_index(folder / INDEX, shards)


def _layout(checkpoint: Checkpoint) -> dict[str, dict[str, tuple[str, StoredArray]]]:
    """For each weight file, calib's name and the original's tensor under each key.

    An adapter is merged. Prefixes left by compiling or distributed training are dropped, as some
    loaders skip unknown names. Only OFT's modules keep `module.`, which OFT itself strips.
    """
    files: dict[str, dict[str, tuple[str, StoredArray]]] = defaultdict(dict)
    # Not every LeRobot policy reads shards, and the pickled ones are written as one file too.
    own = (checkpoint.adapted or checkpoint).files
    shards = set(own.index.values()) if own.first == INDEX and not is_lerobot(checkpoint) else ()
    for name, file in checkpoint.weight_map.items():
        if not is_factor(name):  # What is left of an adapter has no matrix, and is never read.
            place = file if file in shards else min(shards, default=WEIGHTS)
            files[place][name] = name, checkpoint.tensor(name)
    for module, file in checkpoint.attached.items():
        keys = read_state_dict(checkpoint.source.path(file))
        mark = _PARALLEL if all(key.startswith(_PARALLEL) for key in keys) else ""
        saved = checkpoint.files.arrays(file).items()
        files[file] = {mark + key: (f"{module}.{key}", stored) for key, stored in saved}
    return files


def _as_saved(
    tensors: TensorIndex, changed: Mapping[str, StoredArray]
) -> tuple[dict[str, StoredArray], set[str]]:
    """The new values by the names that upstream saves them under, and the tensors that are merged
    into those and so must be zero."""
    new: dict[str, StoredArray] = {}
    zeroed: set[str] = set()
    for name, values in changed.items():
        saved, *merged = tensors.saved_as(name)
        new[saved] = tensors.as_saved(name, values)
        zeroed.update(merged)
    # An output matrix that was saved beside the table it is tied to must follow it. Upstream loads
    # both into one tensor, where the original's values could overwrite the new ones.
    head, table = tensors.lm_head, tensors.table
    is_unread = head in tensors.checkpoint.weight_map and tensors.is_unread(head)
    if table in changed and is_unread and are_equal(tensors.stored(head), tensors.stored(table)):
        new[head] = changed[table]
    return new, zeroed


def _zeros_like(stored: StoredArray) -> StoredArray:
    zeros = partial(np.zeros, stored.shape, stored.dtype)
    return ComputedArray(stored.path, 0, stored.dtype, stored.shape, zeros)


def are_equal(first: StoredArray, second: StoredArray) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    rows = zip(first.map().view(np.uint8), second.map().view(np.uint8), strict=True)
    return is_alike and all(np.array_equal(*pair) for pair in rows)


def _other_files(original: Checkpoint, is_needed: Callable[[str], bool]) -> list[str]:
    """The files to copy: all but adapters and unrounded copies of the weights. LeRobot's statistics
    are safetensors files too, and openpi's lie several folders down."""
    names = {*original.source.walk(depth=2), *original.source.walk("assets")}
    return [
        name
        for name in sorted(names | set(filter(original.has, [_CONFIG])))
        if is_needed(name)
        or name.startswith("policy_")
        or not name.endswith((*SUFFIXES, adapters.CONFIG))
    ]


def _write_index(path: Path, shards: dict[str, dict[str, StoredArray]]) -> None:
    size = sum(expanded_bytes(one) for tensors in shards.values() for one in tensors.values())
    places = {name: file for file, tensors in shards.items() for name in tensors}
    index = {"metadata": {"total_size": size}, "weight_map": places}
    path.write_text(json.dumps(index, indent=2), "ascii")


def _place(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.json(_CONFIG) if checkpoint.has(_CONFIG) else {}


def is_lerobot(checkpoint: Checkpoint) -> bool:
    """An openpi checkpoint counts too, since it also keeps its weights in one file."""
    return "model_type" not in _config(checkpoint)
