"""Writes weight files in the formats that upstream reads, with packed matrices expanded."""

import json
import math
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from calib.files.arrays import BFLOAT16, StoredArray
from calib.files.compact import PackedArray
from calib.nn.input_forms import InputForm
from calib.nn.pieces import rows_at_once
from calib.nn.tensors import to_torch
from calib.policy.weights import decoded, read_tensor

Tensors = Mapping[str, StoredArray]
_ALIGNMENT = 8


def decoded_rows(stored: PackedArray) -> Iterator[torch.Tensor]:
    """A matrix in float32, which holds its values exactly, a few rows at a time."""
    packed, form = to_torch(stored.blocks()), InputForm.of(stored)
    for blocks in packed.split(rows_at_once("convert", stored.shape[1], packed.device)):
        yield decoded(stored, blocks, form)


def expanded_bytes(stored: StoredArray) -> int:
    return math.prod(stored.shape) * _dtype(stored).itemsize


def write_safetensors(path: Path, tensors: Tensors, advance: Callable[[], object]) -> None:
    """Write a tensor at a time. The safetensors library would need them all in memory."""
    # LeRobot's pi0 reads in the file's order and lets `lm_head` overwrite an `embed_tokens` that
    # came earlier. So names give the order, but for the few tensors that would misalign others.
    names = sorted(tensors, key=lambda name: (_misalignment(tensors[name]), name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        stored, start = tensors[name], end
        end += expanded_bytes(stored)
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


def write_state_dict(path: Path, tensors: Tensors, advance: Callable[[], object]) -> None:
    """One module's tensors are in memory together, since they are pickled together."""
    state = {}
    for name, stored in tensors.items():
        state[name] = read_tensor(stored)
        advance()
    with path.open("wb") as file:  # Given a name, torch hides a full disk behind its own error.
        torch.save(state, file)


def _misalignment(stored: StoredArray) -> int:
    """A sort key that puts tensors of odd sizes last, the narrowest types at the very end."""
    return _ALIGNMENT + 1 - _dtype(stored).itemsize if expanded_bytes(stored) % _ALIGNMENT else 0


def _dtype(stored: StoredArray) -> np.dtype[Any]:
    """Packed matrices become float32, since a 16-bit type would round scale × code again."""
    return np.dtype("<f4") if isinstance(stored, PackedArray) else stored.dtype


def _type_name(dtype: np.dtype[Any]) -> str:
    irregular = {BFLOAT16: "BF16", np.dtype(bool): "BOOL"}
    return irregular.get(dtype, f"{dtype.kind.upper()}{8 * dtype.itemsize}")
