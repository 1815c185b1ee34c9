"""A layer's tensors under transformers' and GGUF's names, and the one way their rows differ."""

from typing import TypeVar

import numpy as np
import torch

Rows = TypeVar("Rows", torch.Tensor, np.ndarray)

MATRICES = {
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
SHARING_AN_INPUT = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
NORMS = {"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"}


def layer_names(layer: int, module: str) -> tuple[str, str]:
    """A module's weight, as the language model and as a GGUF file name it."""
    return f"layers.{layer}.{module}.weight", f"blk.{layer}.{(MATRICES | NORMS)[module]}.weight"


def matrix_names(layers: int) -> dict[str, str]:
    return dict(layer_names(layer, module) for layer in range(layers) for module in MATRICES)


def reorder(rows: Rows, gguf_name: str, head_size: int, *, to_gguf: bool) -> Rows:
    """llama.cpp's Llama rotates neighbouring rows of a head; transformers rotates its halves."""
    if not gguf_name.endswith((".attn_q.weight", ".attn_k.weight")):
        return rows
    pairs = (2, head_size // 2) if to_gguf else (head_size // 2, 2)
    return rows.reshape(-1, *pairs, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)
