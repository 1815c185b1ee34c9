"""The vision towers' attention, by whichever kernels are quickest on this kind of CPU.

The choice follows from the CPU's features and never from a timing, so that one machine always gives
the same bytes.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.kernels import has_avx512, has_onednn, times_transposed

_FEW_TOKENS = 512  # Up to here, two plain products in bfloat16 beat the fused kernel.
# A head with fewer tokens or channels than these is quicker in the fused kernel than on its own.
_LEAST_TOKENS, _LEAST_SIZE = 256, 64
_SCORES_AT_ONCE = 2**21  # They stay in the cache between the two products.


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unmasked attention over [batch, heads, tokens, size]."""
    is_traced = torch.compiler.is_compiling() or any(one.requires_grad for one in (q, k, v))
    if q.is_cpu and not is_traced:
        is_bfloat16, is_fast = q.dtype == torch.bfloat16, has_onednn("cpu", q.dtype)
        if is_bfloat16 and not is_fast:  # As in `linear`.
            return attention(q.float(), k.float(), v.float()).to(q.dtype)
        if is_bfloat16 and k.shape[2] <= _FEW_TOKENS:
            return _in_batches_of_heads(q.contiguous(), k.contiguous(), v.contiguous())
        is_large = k.shape[2] >= _LEAST_TOKENS and k.shape[3] >= _LEAST_SIZE
        if is_fast and is_large and _is_fused_kernel_slow():
            return _head_by_head(q, k.contiguous(), v.contiguous())
    return functional.scaled_dot_product_attention(q, k, v)


@cache
def _is_fused_kernel_slow() -> bool:
    """torch's fused kernel multiplies with MKL, which uses AVX-512 only on Intel's CPUs."""
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return has_avx512() and "AMD" in features.get("cpu_name", "")


def _in_batches_of_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    unused, scale, result = q.new_empty(()), q.shape[-1] ** -0.5, _empty_result(q)
    heads = max(1, _SCORES_AT_ONCE // (q.shape[2] * k.shape[2]))
    for image in zip(q, k, v, result, strict=True):
        for queries, keys, values, seen in zip(*(one.split(heads) for one in image), strict=True):
            scores = torch.baddbmm(unused, queries, keys.mT, beta=0, alpha=scale)
            seen.copy_(torch.bmm(torch.softmax(scores, -1, out=scores), values))
    return result


def _head_by_head(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """torch reaches oneDNN's float32 kernels only with one pair of matrices at a time."""
    scale, result = q.shape[-1] ** -0.5, _empty_result(q)
    rows = max(1, _SCORES_AT_ONCE // k.shape[2])
    for image in zip(q, k, v, result, strict=True):
        for queries, keys, values, seen in zip(*image, strict=True):
            for some, own in zip(queries.split(rows), seen.split(rows), strict=True):
                scores = times_transposed(some * scale, keys)
                own.copy_(times_transposed(torch.softmax(scores, -1, out=scores), values.T))
    return result


def _empty_result(q: Tensor) -> Tensor:
    """With the tokens outermost in memory, joining the heads is free."""
    return q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
