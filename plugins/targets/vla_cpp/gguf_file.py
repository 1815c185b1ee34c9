"""Writes an architecture's keys and tensors, with one tensor in memory at a time."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValueType, GGUFWriter

from calib.base.errors import CalibError
from calib.base.terminal import progress
from calib.files.arrays import BFLOAT16, Array
from calib.files.compact import PackedArray
from calib.files.space import require_space
from calib.nn.blocks import KEPT, block_type
from calib.plugins.targets.vla_cpp.architecture import TABLE, Architecture
from calib.plugins.targets.weights import Weights

_KEY_TYPES = {
    int: GGUFValueType.UINT32,
    float: GGUFValueType.FLOAT64,
    np.float32: GGUFValueType.FLOAT32,
    str: GGUFValueType.STRING,
}


@dataclass(frozen=True)
class _Tensor:
    kind: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    """Its bytes. Where they are fewer than the shape needs, zeros follow."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * block_type(self.kind).row_bytes(self.shape[-1])


def write_gguf(path: Path, architecture: Architecture, weights: Weights) -> str:
    """Gives the oldest release of vla.cpp that runs the file."""
    tensors = _tensors(architecture, weights)
    size = sum(tensor.nbytes for tensor in tensors.values())
    require_space([(path.parent, size)], "target=vla_cpp", "Choose another output_dir.")
    version = architecture.version(any(tensor.kind not in KEPT for tensor in tensors.values()))
    own = {"architecture": architecture.name, **architecture.keys()}
    keys = {f"{architecture.name}.{key}": value for key, value in own.items()}
    keys["calib.vla_cpp_version"] = version
    keys["calib.provenance"] = json.dumps(weights.manifest.provenance)

    writer = GGUFWriter(path, architecture.name)
    for key, value in keys.items():
        writer.add_key_value(key, value, _KEY_TYPES[type(value)])
    for name, tensor in tensors.items():
        kind = GGMLQuantizationType[tensor.kind]
        # Any dtype but uint8 says that the shape counts weights, not bytes.
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        with progress("Writing for vla.cpp", len(tensors), "tensor") as bar:
            for tensor in tensors.values():
                data = tensor.read().reshape(-1).view(np.uint8)
                spare = tensor.nbytes - data.size
                writer.write_tensor_data(np.pad(data, (0, spare)) if spare else data)
                bar.update()
    finally:
        writer.close()
    return version


def _tensors(architecture: Architecture, weights: Weights) -> dict[str, _Tensor]:
    tensors = {
        own: _tensor(architecture, weights, name) for name, own in architecture.names.items()
    }
    for own, values in architecture.computed(weights).items():
        tensors[own] = _Tensor("F32", values.shape, values.astype(np.float32).copy)
    for own in filter(architecture.can_widen, architecture.names.values()):
        # A padded matrix's spare columns are fed by rows of zeros, and the GELU of 0 is 0.
        for name in (own.replace("fc2.weight", f"fc1.{kind}") for kind in ("weight", "bias")):
            wider = (tensors[own].shape[1], *tensors[name].shape[1:])
            tensors[name] = replace(tensors[name], shape=wider)
    return tensors


def _tensor(architecture: Architecture, weights: Weights, name: str) -> _Tensor:
    stored, is_table = weights.stored(name), architecture.names[name] == TABLE
    if isinstance(stored, PackedArray):
        kind, (rows, width) = block_type(stored.kind), stored.shape
        if architecture.can_run(name, width, kind):
            return _Tensor(kind.name, (rows, kind.padded(width)), stored.blocks)
        if not is_table:
            raise CalibError(
                f"vla.cpp cannot run {name} as {kind.name}. Quantize the original again with "
                "target=vla_cpp, which then chooses only types that it can."
            )
    plain = "BF16" if is_table or stored.dtype == BFLOAT16 else "F32"
    return _Tensor(
        plain, stored.shape, lambda: weights.values(name, KEPT[plain]).view(torch.uint8).numpy()
    )
