"""Faster CPU paths through oneDNN. Each has the plain torch call as its fallback and its oracle."""

from functools import cache
from typing import Any

import torch
from torch.nn import functional

from calib.base.runtime import has_bfloat16

_TYPICAL_ROWS = 512
_WORTH_PACKING = 192


@cache
def has_onednn(device: str, dtype: torch.dtype) -> bool:
    """Whether the operators exist and work here. They are not part of torch's stable interface."""
    if device != "cpu" or (dtype == torch.bfloat16 and not has_bfloat16(device)):
        return False
    try:
        ones = torch.ones(2, 2, dtype=dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(ones, _TYPICAL_ROWS)
        return bool((_onednn(ones, packed, None) == 2).all())
    except (AttributeError, RuntimeError):
        return False


def _onednn(x: torch.Tensor, weight: torch.Tensor, bias: Any, gelu: bool = False) -> torch.Tensor:
    after: tuple[Any, ...] = ("gelu", [], "none") if gelu else ("none", [], "")
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, *after)
    return result


def times_transposed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.T`. In float32 oneDNN is about twice as fast as torch's default on some CPUs."""
    if has_onednn(a.device.type, a.dtype) and a.numel() and b.numel():
        return _onednn(a.contiguous(), b.contiguous(), None)
    return a @ b.T


class Linear(torch.nn.Module):
    """A linear layer for inference, with its weight laid out once for the CPU's kernels."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None, fast: bool = True) -> None:
        super().__init__()
        self.is_packed = fast and has_onednn(weight.device.type, weight.dtype)
        if self.is_packed:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        self.weight, self.bias = weight, bias

    def forward(self, x: torch.Tensor, gelu: bool = False) -> torch.Tensor:
        if self.is_packed:
            return _onednn(x, self.weight, self.bias, gelu)
        y = functional.linear(x, self.weight, self.bias)
        return functional.gelu(y) if gelu else y


def pack_float32_linears(module: torch.nn.Module) -> None:
    """In bfloat16 torch already calls oneDNN, and a small matrix has nothing to gain from it."""
    for name, child in module.named_children():
        if type(child) is not torch.nn.Linear:
            pack_float32_linears(child)
        elif child.weight.dtype == torch.float32 and min(child.weight.shape) >= _WORTH_PACKING:
            setattr(module, name, Linear(child.weight, child.bias))


def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, fast: bool = True) -> torch.Tensor:
    """Unmasked attention over [batch, heads, rows, size]."""
    if not (fast and q.dtype == torch.bfloat16 and has_onednn(q.device.type, q.dtype)):
        return functional.scaled_dot_product_attention(q, k, v)
    # For a few hundred rows, two plain products beat the fused kernel, if they stay in the cache.
    unused, scale = q.new_empty(()), q.shape[-1] ** -0.5
    result = q.new_empty(q.transpose(1, 2).shape)  # Row by row, so that joining the heads is free.
    for image in range(len(q)):
        scores = torch.baddbmm(unused, q[image], k[image].mT, beta=0, alpha=scale)
        result[image] = torch.bmm(scores.softmax(-1), v[image]).transpose(0, 1)
    return result.transpose(1, 2)
