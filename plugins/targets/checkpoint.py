"""The original's folder with the compact policy's values in it, for upstream's own scripts."""

import json
import math
import shutil
import struct
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calib.base.errors import CalibError, shortlist
from calib.base.terminal import progress
from calib.contracts.tensor_index import TensorIndex
from calib.files import adapters
from calib.files.adapters import is_factor
from calib.files.arrays import BFLOAT16, ComputedArray, StoredArray
from calib.files.checkpoint import Checkpoint
from calib.files.compact import PackedArray
from calib.files.model_folders import INDEX, WEIGHTS
from calib.files.publishing import require_space
from calib.files.weight_files import SUFFIXES, read_state_dict
from calib.plugins.targets.weights import Weights, decoded_rows
from calib.policy.model import PolicyModel
from calib.policy.weights import check_weights, read_tensor
from calib.quantize.target import Target

_CONFIG, _ABOUT = "config.json", "quantization.json"
_PARALLEL = "module."
_OFT_FLAGS = {
    "FiLM": " --use_film True",
    "diffusion": " --use_diffusion True --use_l1_regression False",
}
"""OFT takes its variant from flags. Without the one for FiLM, it runs the shards' stale towers."""
Tensors = Mapping[str, StoredArray]
_ALIGNMENT = 8


class UpstreamCheckpoint(Target):
    takes_own_types = True

    def check(self, model: PolicyModel) -> None:
        check_weights(network := model.network())
        saved = {name for held in _layout(model.checkpoint).values() for name, _ in held.values()}
        read = (model.tensors.saved_as(name)[0] for name, _ in network.named_parameters())
        if placeless := [name for name in read if name not in saved]:
            raise CalibError(
                f"{model.checkpoint.label} does not store {shortlist(placeless, 3)} as the policy "
                "reads them, so upstream would not load their rounded values. Leave out "
                "target=checkpoint."
            )

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        checkpoint, weights = original.checkpoint, Weights(compact, original)
        rounded, zeroed = _changed(original.tensors, weights)

        def written(name: str, stored: StoredArray) -> StoredArray:
            return _zeros_like(stored) if name in zeroed else rounded.get(name, stored)

        files = {
            file: {key: written(*saved) for key, saved in held.items()}
            for file, held in _layout(checkpoint).items()
        }
        size = sum(_expanded_bytes(one) for tensors in files.values() for one in tensors.values())
        require_space([(folder, size)], "target=checkpoint", "Choose another output_dir.")
        with progress("Expanding", sum(map(len, files.values())), "tensor") as bar:
            for file, tensors in files.items():
                is_module = file in checkpoint.attached.values()
                write = _write_state_dict if is_module else _write_safetensors
                write(_place(folder, file), tensors, bar.update)
        # Copied, never linked: OFT writes into the folder that it loads.
        for name in _other_files(checkpoint, compact.checkpoint):
            shutil.copyfile(checkpoint.path(name), _place(folder, name))
        if (config := _config(checkpoint)).get("use_peft"):  # LeRobot would look for an adapter.
            (folder / _CONFIG).write_text(json.dumps(config | {"use_peft": False}, indent=4))
        shards = {f: held for f, held in files.items() if f not in checkpoint.attached.values()}
        if shards.keys() != {WEIGHTS}:
            _write_index(folder / INDEX, shards)
        types = {name: one.type for name, one in weights.manifest.tensors.items() if one.type}
        about = {"provenance": weights.manifest.provenance, "types": types}
        (folder / _ABOUT).write_text(json.dumps(about, indent=1), "ascii")
        lines = [_command(original), "Its weights are expanded: it saves no memory and no time."]
        if getattr(original.options, "prompt_style", None) == "lerobot_0_4":
            lines.append("Run it with LeRobot 0.4, whose inputs it was trained and calibrated on.")
        return lines


def _layout(checkpoint: Checkpoint) -> dict[str, dict[str, tuple[str, StoredArray]]]:
    """For each weight file, calib's name and the original's tensor under each key.

    An adapter is merged. Prefixes left by compiling or distributed training are dropped, as some
    loaders skip unknown names. Only OFT's modules keep `module.`, which OFT itself strips.
    """
    files: dict[str, dict[str, tuple[str, StoredArray]]] = defaultdict(dict)
    # Not every LeRobot policy reads shards, and the pickled ones are written as one file too.
    own = (checkpoint.adapted or checkpoint).files
    shards = set(own.index.values()) if own.first == INDEX and not _is_lerobot(checkpoint) else ()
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


def _changed(tensors: TensorIndex, weights: Weights) -> tuple[dict[str, StoredArray], set[str]]:
    """The rounded matrices, by the names that upstream saves them under, and the tensors that are
    merged into those and so must be zero."""
    rounded: dict[str, StoredArray] = {}
    zeroed: set[str] = set()
    for name in (name for name, record in weights.manifest.tensors.items() if record.type):
        saved, *merged = tensors.saved_as(name)
        rounded[saved] = weights.stored(name)
        zeroed.update(merged)
    # An output matrix that was saved beside the table it is tied to must follow it. Upstream loads
    # both into one tensor, where the original's values could overwrite the rounded ones.
    head, table = tensors.lm_head, tensors.table
    if head in weights.manifest.unread and _are_equal(tensors.stored(head), tensors.stored(table)):
        rounded[head] = weights.stored(table)
    return rounded, zeroed


def _zeros_like(stored: StoredArray) -> StoredArray:
    zeros = partial(np.zeros, stored.shape, stored.dtype)
    return ComputedArray(stored.path, 0, stored.dtype, stored.shape, zeros)


def _are_equal(first: StoredArray, second: StoredArray) -> bool:
    is_alike = (first.shape, first.dtype) == (second.shape, second.dtype)
    rows = zip(first.map().view(np.uint8), second.map().view(np.uint8), strict=True)
    return is_alike and all(np.array_equal(*pair) for pair in rows)


def _other_files(original: Checkpoint, compact: Checkpoint) -> list[str]:
    """The files to copy: all but adapters and unrounded copies of the weights. LeRobot's statistics
    are safetensors files too, and openpi's lie several folders down."""
    names = {*original.source.walk(depth=2), *original.source.walk("assets")}
    return [
        name
        for name in sorted(names | set(filter(original.has, [_CONFIG])))
        if compact.has(name)
        or name.startswith("policy_")
        or not name.endswith((*SUFFIXES, adapters.CONFIG))
    ]


def _write_index(path: Path, shards: dict[str, dict[str, StoredArray]]) -> None:
    size = sum(_expanded_bytes(one) for tensors in shards.values() for one in tensors.values())
    places = {name: file for file, tensors in shards.items() for name in tensors}
    index = {"metadata": {"total_size": size}, "weight_map": places}
    path.write_text(json.dumps(index, indent=2), "ascii")


def _place(folder: Path, name: str) -> Path:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    return folder / name


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    return checkpoint.json(_CONFIG) if checkpoint.has(_CONFIG) else {}


def _is_lerobot(checkpoint: Checkpoint) -> bool:
    """An openpi checkpoint counts too, since it also keeps its weights in one file."""
    return "model_type" not in _config(checkpoint)


def _command(model: PolicyModel) -> str:
    if model.variant == "openpi":
        script = "uv run scripts/serve_policy.py policy:checkpoint"
        return f"{script} --policy.config=CONFIG --policy.dir={{folder}}"
    if _is_lerobot(model.checkpoint):
        return "lerobot-eval --policy.path={folder} --env.type=ENV"
    if model.checkpoint.type == "openvla":
        script = "python experiments/robot/libero/run_libero_eval.py"
        flags = "".join(own for kind, own in _OFT_FLAGS.items() if kind in (model.variant or ""))
        return f"{script} --pretrained_checkpoint {{folder}} --task_suite_name SUITE{flags}"
    return "Give {folder} to upstream's code, in place of the original."


def _expanded_bytes(stored: StoredArray) -> int:
    return math.prod(stored.shape) * _dtype(stored).itemsize


def _write_safetensors(path: Path, tensors: Tensors, advance: Callable[[], object]) -> None:
    """Write a tensor at a time. The safetensors library would need them all in memory."""
    # LeRobot's pi0 reads in the file's order and lets `lm_head` overwrite an `embed_tokens` that
    # came earlier. So names give the order, but for the few tensors that would misalign others.
    names = sorted(tensors, key=lambda name: (_misalignment(tensors[name]), name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        stored, start = tensors[name], end
        end += _expanded_bytes(stored)
        kind = _type_name(_dtype(stored))
        header[name] = {"dtype": kind, "shape": stored.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for stored in map(tensors.__getitem__, names):
            if isinstance(stored, PackedArray):
                file.writelines(rows.numpy().data for rows in decoded_rows(stored))
            else:
                file.write(stored.read().reshape(-1).view(np.uint8).data)
            advance()


def _write_state_dict(path: Path, tensors: Tensors, advance: Callable[[], object]) -> None:
    """One module's tensors are in memory together, since they are pickled together."""
    state = {}
    for name, stored in tensors.items():
        state[name] = read_tensor(stored)
        advance()
    with path.open("wb") as file:  # Given a name, torch hides a full disk behind its own error.
        torch.save(state, file)


def _misalignment(stored: StoredArray) -> int:
    """A sort key that puts tensors of odd sizes last, the narrowest types at the very end."""
    return _ALIGNMENT + 1 - _dtype(stored).itemsize if _expanded_bytes(stored) % _ALIGNMENT else 0


def _dtype(stored: StoredArray) -> np.dtype[Any]:
    """Packed matrices become float32, since a 16-bit type would round scale × code again."""
    return np.dtype("<f4") if isinstance(stored, PackedArray) else stored.dtype


def _type_name(dtype: np.dtype[Any]) -> str:
    irregular = {BFLOAT16: "BF16", np.dtype(bool): "BOOL"}
    return irregular.get(dtype, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
