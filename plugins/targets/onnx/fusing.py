"""Attention and rotary positions as ONNX Runtime's fused operators, each in place of several."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from calib.nn.decoder import merged, rotated
from calib.plugins.targets.onnx.building import RUNTIME


class Fusing(TorchFunctionMode):
    """While a stage is traced inside this, each of those calls becomes its operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.scaled_dot_product_attention and not kwargs.get("is_causal"):
            return _attention(*args, **kwargs)
        if func is rotated and _has_one_table(*args):
            return _rotated(*args)
        return func(*args, **kwargs)


def _operator(name: str, like: Tensor, *inputs: Tensor | None, **attributes: Any) -> Tensor:
    """Its first input is `like`, whose shape its output has too."""
    result: Tensor = torch.onnx.ops.symbolic(
        f"{RUNTIME}::{name}",
        (like, *inputs),
        attributes,
        dtype=like.dtype,
        shape=like.shape,
        version=1,
    )
    return result


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    **_: object,
) -> Tensor:
    (batch, heads, tokens, size), key_heads = query.shape, key.shape[1]
    bias, sharing = attn_mask, heads // key_heads
    if bias is not None:
        if bias.dtype == torch.bool:
            bias = torch.where(bias, 0.0, torch.finfo(query.dtype).min)
        bias = bias[:, :, :, None].expand(-1, -1, tokens, sharing, -1).flatten(2, 3)
    # Queries that share their keys count as further tokens of one head, so no key is copied.
    apart = query.reshape(batch, key_heads, sharing, tokens, size).permute(0, 3, 2, 1, 4)
    joined = merged(query) if sharing == 1 else apart.flatten(3).flatten(1, 2)
    if sharing == 1 and bias is None:  # Only in this layout does it never store all the scores.
        key, value = merged(key), merged(value)
    keys = {"num_heads": key_heads, "scale": scale or size**-0.5}
    seen = _operator("MultiHeadAttention", joined, key, value, None, None, bias, **keys)
    if sharing > 1:
        seen = seen.reshape(apart.shape).transpose(2, 3)
    return seen.reshape(batch, tokens, heads, size).transpose(1, 2)


def _has_one_table(heads: Tensor, cos: Tensor, sin: Tensor) -> bool:
    """Whether the angles are the same for the whole batch, and for every head."""
    return heads.ndim == cos.ndim == 4 and all(type(n) is int and n == 1 for n in cos.shape[:2])


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The operator looks each token's angles up in a table, from a given first row on."""
    half, first = heads.shape[-1] // 2, torch.zeros(1, dtype=torch.int64)
    return _operator("RotaryEmbedding", heads, first, cos[0, 0, :, :half], sin[0, 0, :, :half])
