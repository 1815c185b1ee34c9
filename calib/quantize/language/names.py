"""A layer's tensors under transformers' and GGUF's names, and the one way their rows differ."""

from functools import cache
from typing import TypeVar

import gguf
import torch

from calib.files.arrays import Array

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
