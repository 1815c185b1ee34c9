"""The vision towers' attention, by whichever kernels are quickest on this kind of CPU.

The choice follows from the CPU's features and never from a timing, so that one machine always gives
the same bytes.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.kernels import has_avx512, has_onednn

_FEW_TOKENS = 512  # Up to here, two plain products in bfloat16 beat the fused kernel.
_SCORES_AT_ONCE = 2**21  # They stay in the cache between the two products.


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unmasked attention over [batch, heads, tokens, size]."""
    is_traced = torch.compiler.is_compiling() or any(one.requires_grad for one in (q, k, v))
    if q.is_cpu and q.dtype == torch.bfloat16 and not is_traced:
        if not has_onednn("cpu", q.dtype):  # As in `linear`.
            return attention(q.float(), k.float(), v.float()).to(q.dtype)
        if k.shape[2] <= _FEW_TOKENS or _is_fused_kernel_slow():
            return _in_two_products(q.contiguous(), k.contiguous(), v.contiguous())
    return functional.scaled_dot_product_attention(q, k, v)


@cache
def _is_fused_kernel_slow() -> bool:
    """torch's fused kernel multiplies with MKL, which uses AVX-512 only on Intel's CPUs."""
    features = torch.cpu.get_capabilities() if hasattr(torch.cpu, "get_capabilities") else {}
    return has_avx512() and "AMD" in features.get("cpu_name", "")


def _in_two_products(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    unused, scale = q.new_empty(()), q.shape[-1] ** -0.5
    # With the tokens outermost in memory, joining the heads is free.
    result = q.new_empty(q.transpose(1, 2).shape).transpose(1, 2)
    heads = max(1, _SCORES_AT_ONCE // (q.shape[2] * k.shape[2]))
    for image in zip(q, k, v, result, strict=True):
        for queries, keys, values, seen in zip(*(one.split(heads) for one in image), strict=True):
            scores = torch.baddbmm(unused, queries, keys.mT, beta=0, alpha=scale)
            seen.copy_(torch.bmm(torch.softmax(scores, -1, out=scores), values))
    return result
