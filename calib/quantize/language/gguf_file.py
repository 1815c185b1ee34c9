"""A GGUF file's tensors: their names, where they lie, and what values they stand for."""

import math
import struct
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np
import torch

from calib.base.errors import CalibError, DamagedDataError
from calib.base.paths import user_path
from calib.files.arrays import Array, StoredArray
from calib.nn.blocks import KEPT
from calib.policy.language_model import LanguageModel

T = TypeVar("T", torch.Tensor, Array)

TABLE, HEAD = "embed_tokens.weight", "lm_head.weight"
SHARING_AN_INPUT = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
_MATRICES = tuple(module for group in SHARING_AN_INPUT for module in group)
_NORMS = ("input_layernorm", "post_attention_layernorm")
_ROUNDING = 4e-3
"""Matrices this near are equal: it is above bfloat16's error, and below a fine-tune's change."""


def weight_name(layer: int, module: str) -> str:
    return f"layers.{layer}.{module}.weight"


@cache
def gguf_names(layers: int) -> dict[str, str]:
    """GGUF's name for each tensor of a Llama. Qwen and Gemma name their matrices alike."""
    known = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    inner = (weight_name(layer, module) for layer in range(layers) for module in _MATRICES + _NORMS)
    return {
        name: str(known.get_name(name if name == HEAD else f"model.{name}", (".weight",)))
        for name in (TABLE, *inner, "norm.weight", HEAD)
    }


def matrix_names(layers: int) -> dict[str, str]:
    """GGUF's name for each matrix of the layers."""
    names = (weight_name(layer, module) for layer in range(layers) for module in _MATRICES)
    return {name: gguf_names(layers)[name] for name in names}


def reorder(rows: T, gguf_name: str, head_size: int, *, to_gguf: bool) -> T:
    """Convert the row order of a query or key matrix. llama.cpp's rotary embedding pairs a head's
    rows 2i and 2i + 1, where transformers pairs row i with row i + head_size / 2."""
    if not gguf_name.endswith((".attn_q.weight", ".attn_k.weight")):
        return rows
    pairs = (2, head_size // 2) if to_gguf else (head_size // 2, 2)
    return rows.reshape(-1, *pairs, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)


@dataclass(frozen=True)
class TensorEntry:
    type: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int


@dataclass(frozen=True)
class GgufFile:
    path: Path
    architecture: str
    tensors: dict[str, TensorEntry]

    def at(self, path: Path) -> "GgufFile":
        """A copy of this file at another path, whose tensors lie at the same offsets."""
        return replace(self, path=path)

    def end_of_layer(self, layer: int) -> int:
        """The offset just past the last of a layer's tensors."""
        own = (entry for name, entry in self.tensors.items() if name.startswith(f"blk.{layer}."))
        return int(max(entry.offset + entry.nbytes for entry in own))

    def blocks(self, name: str) -> Array:
        """A matrix's bytes: uint8 [rows, bytes per row]."""
        entry = self.tensors[name]
        shape = (entry.shape[0], entry.nbytes // entry.shape[0])
        return StoredArray(self.path, entry.offset, np.dtype(np.uint8), shape).read()

    def overwrite(self, name: str, blocks: Array) -> None:
        assert blocks.nbytes == self.tensors[name].nbytes
        with self.path.open("r+b") as file:
            file.seek(self.tensors[name].offset)
            file.write(blocks.data)

    def values(self, name: str) -> torch.Tensor:
        kind = gguf.GGMLQuantizationType[self.tensors[name].type]
        try:
            return torch.from_numpy(np.ascontiguousarray(gguf.dequantize(self.blocks(name), kind)))
        except NotImplementedError:
            raise CalibError(
                f"The gguf package cannot read {kind.name} back, so its quality cannot be "
                "measured. Leave out holdout=, or choose another type."
            ) from None

    def reordered(
        self, rows: torch.Tensor, name: str, model: LanguageModel, *, to_gguf: bool
    ) -> torch.Tensor:
        is_llama = self.architecture == "llama"
        return reorder(rows, name, model.head_size, to_gguf=to_gguf) if is_llama else rows

    def applied_to(self, model: LanguageModel) -> LanguageModel:
        """The model with this file's matrices and table. Norms are never quantized."""
        layers = model.config.num_hidden_layers
        table, head = (gguf_names(layers)[name] for name in (TABLE, HEAD))
        names = matrix_names(layers) | {HEAD: head if head in self.tensors else table}
        read_table = cache(lambda: self.values(table))  # Every sample looks its text up.

        def weight(name: str) -> torch.Tensor | None:
            if name == TABLE and table in self.tensors:
                return read_table()
            if names.get(name) not in self.tensors:
                return None
            return self.reordered(self.values(names[name]), names[name], model, to_gguf=False)

        return model.with_weights(weight)

    def matrix_types(self, model: LanguageModel) -> Counter[str]:
        """How many of the layers' matrices have each type."""
        names = matrix_names(model.config.num_hidden_layers).values()
        return Counter(self.tensors[name].type for name in names)

    def bits_per_weight(self, names: Iterable[str]) -> float:
        entries = [self.tensors[name] for name in names]
        return 8 * sum(e.nbytes for e in entries) / sum(math.prod(e.shape) for e in entries)


class _LayoutReader(gguf.GGUFReader):
    """Passes over the metadata's lists, as the library takes seconds to read a vocabulary."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            kind, count = struct.unpack_from("=IQ", self.data.data, orig_offs)
            end = start = orig_offs + 12
            if kind == gguf.GGUFValueType.STRING:
                for _ in range(count):
                    end += 8 + struct.unpack_from("=Q", self.data.data, end)[0]
            elif kind in self.gguf_scalar_to_np:
                end += count * np.dtype(self.gguf_scalar_to_np[kind]).itemsize
            if end > start:
                return end - orig_offs, [self.data[orig_offs:end]], [], []
        return super()._get_field_parts(orig_offs, raw_type)


def open_gguf(path: Path) -> GgufFile:
    try:
        reader = _LayoutReader(path)
        architecture = str(reader.fields["general.architecture"].contents())
    except (ValueError, LookupError, OverflowError, struct.error):
        raise DamagedDataError(f"{path} is not a whole GGUF file. Make it again.") from None
    tensors = {
        t.name: TensorEntry(
            t.tensor_type.name, tuple(t.shape.tolist()[::-1]), t.data_offset, t.n_bytes
        )
        for t in reader.tensors
    }
    return GgufFile(path, architecture, tensors)


def open_given_gguf(location: str, model: LanguageModel) -> GgufFile:
    """A user's file must hold this checkpoint's matrices, unquantized."""
    path = user_path(location)
    if not path.is_file():
        raise CalibError(f"gguf={location} is not a file. Correct the path.")
    file = open_gguf(path)
    layers, applied = model.config.num_hidden_layers, file.applied_to(model)

    def problem(name: str, gguf_name: str) -> str | None:
        if gguf_name not in file.tensors:
            return f"it has no {gguf_name}"
        if file.tensors[gguf_name].type not in KEPT:
            return f"{gguf_name} is already quantized"
        own = model.tensor(name)
        is_same = file.tensors[gguf_name].shape == own.shape and bool(
            (applied.tensor(name) - own).norm() <= _ROUNDING * own.norm()
        )
        return None if is_same else f"{gguf_name} has other values"

    extra = (
        f"it has more than {layers} layers"
        if f"blk.{layers}.attn_q.weight" in file.tensors
        else None
    )
    problems = (problem(*names) for names in matrix_names(layers).items())
    if found := extra or next(filter(None, problems), None):
        raise CalibError(
            f"{file.path} is not the language model of the set's checkpoint: {found}. "
            "Convert that checkpoint, as F16 or BF16."
        )
    return file
