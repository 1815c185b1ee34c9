"""Attention as ONNX Runtime's one fused operator, in place of its products and its softmax."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from calib.nn.decoder import merged
from calib.plugins.targets.onnx.building import RUNTIME


class FusingAttention(TorchFunctionMode):
    """While a stage is traced inside this, each call of torch's attention becomes that operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_attention = func is functional.scaled_dot_product_attention
        return (_fused if is_attention and not kwargs.get("is_causal") else func)(*args, **kwargs)


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    *,
    scale: float | None = None,
    **_: object,
) -> Tensor:
    (batch, heads, tokens, size), key_heads = query.shape, key.shape[1]
    bias = attn_mask
    if bias is not None:
        if bias.dtype == torch.bool:
            bias = torch.where(bias, 0, torch.finfo(query.dtype).min)
        bias = bias.expand(-1, -1, tokens, -1).repeat(1, 1, heads // key_heads, 1)
    # Queries that share their keys count as further tokens of one head, so no key is copied.
    joined = merged(query.reshape(batch, key_heads, -1, size))
    seen = torch.onnx.ops.symbolic(
        f"{RUNTIME}::MultiHeadAttention",
        (joined, key, value, None, None, bias),
        {"num_heads": key_heads, "scale": scale or size**-0.5},
        dtype=query.dtype,
        shape=joined.shape,
        version=1,
    )
    return torch.unflatten(seen, 2, (key_heads, size)).transpose(1, 2).reshape(query.shape)
