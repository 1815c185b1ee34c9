"""Faster ways to compute on a CPU. Each falls back on the plain torch call, and is tested by it."""

import math
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from calib.base.runtime import has_bfloat16
from calib.nn.changes import is_hooked

Gelu = Literal["none", "tanh"]
"""torch's names for the exact GELU and for its approximation."""

_GELU_SLOPE, _GELU_CUBIC = math.sqrt(8 / math.pi), 0.044715
_TYPICAL_TOKENS = 512
_WORTH_PACKING = 192


@cache
def has_onednn(device: str, dtype: torch.dtype) -> bool:
    """Whether the operators exist and work here. They are not part of torch's stable interface."""
    if device != "cpu" or (dtype == torch.bfloat16 and not has_bfloat16(device)):
        return False
    try:
        ones = torch.ones(2, 2, dtype=dtype)
        packed = torch.ops.mkldnn._reorder_linear_weight(ones, _TYPICAL_TOKENS)
        return bool((_onednn(ones, packed, None) == 2).all())
    except (AttributeError, RuntimeError):
        return False


def has_avx512() -> bool:
    """Whether torch's kernels use it, which ATEN_CPU_CAPABILITY can forbid."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def has_integer_product() -> bool:
    """Whether this CPU's `torch._int_mm` is quick and exact. Without VNNI it is a plain loop, and
    where oneDNN is kept from using VNNI, it clips large sums."""
    if not torch.cpu._is_vnni_supported() or not has_avx512():
        return False
    largest = torch.full((64, 64), 127, dtype=torch.int8, device="cpu")
    return bool((torch._int_mm(largest, largest.T) == 64 * 127**2).all())


def _onednn(
    x: torch.Tensor, weight: torch.Tensor, bias: Any, gelu: Gelu | None = None
) -> torch.Tensor:
    after: tuple[Any, ...] = ("gelu", [], gelu) if gelu else ("none", [], "")
    result: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, *after)
    return result


def times_transposed(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b.T`. In float32 oneDNN is about twice as fast as torch's default on some CPUs."""
    if has_onednn(a.device.type, a.dtype) and a.numel() and b.numel():
        # It copies `b` into a layout of its own, and reads either order for that.
        return _onednn(a.contiguous(), b if b.T.is_contiguous() else b.contiguous(), None)
    return a @ b.T


class FastLinear(torch.nn.Module):
    """A linear layer for inference, with its weight laid out once for the CPU's kernels.

    Nothing else can read or change such a weight, so users get `use_ordinary_linears` first.
    """

    weight: torch.Tensor
    bias: torch.Tensor | None

    def forward(self, x: torch.Tensor, gelu: Gelu | None = None) -> torch.Tensor:
        if x.requires_grad:  # The operator has no backward, and would drop gradients silently.
            raise RuntimeError("This network was loaded for inference. Load it with fast=False.")
        return _onednn(x, self.weight, self.bias, gelu)


def use_fast_linears(root: torch.nn.Module, under: str = "") -> None:
    """Make the loaded linear layers at and below a path faster, where that pays. A layer with a
    hook stays as it is, since the hook may read its weight."""
    for layer in root.get_submodule(under).modules():
        if type(layer) is torch.nn.Linear and is_large(layer.weight):
            weight = layer.weight.detach()
            if has_onednn(weight.device.type, weight.dtype) and not is_hooked(layer):
                del layer.weight
                packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_TOKENS)
                layer.register_buffer("weight", packed, persistent=False)
                layer.__class__ = FastLinear  # type: ignore[assignment]
            elif weight.is_cpu and weight.dtype == torch.bfloat16:
                layer.__class__ = Linear


class Linear(torch.nn.Linear):
    """A faster linear layer that keeps its weight as it is, so that it can be unloaded."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


class RoughLinear(torch.nn.Linear):
    """Holds its weight and multiplies in bfloat16. Its bias and its result are float32, so that the
    error is a share of this product alone, and not of the residual stream."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        y = linear(input.bfloat16(), self.weight).float()
        return y if self.bias is None else y.add_(self.bias)


def use_rough_linears(root: torch.nn.Module, matrices: Iterable[str]) -> None:
    """Before loading, make the layers of these weights `RoughLinear`, where that pays."""
    for name in matrices:
        layer = root.get_submodule(name.removesuffix(".weight"))
        if type(layer) is torch.nn.Linear and is_large(layer.weight):
            layer.__class__ = RoughLinear


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`functional.linear`, for a large weight in its ordinary layout."""
    is_fast = has_onednn(weight.device.type, weight.dtype)
    if weight.is_cpu and weight.dtype == torch.bfloat16 and not is_fast:
        # Hardware also adds in float32, and rounds only the result. torch's emulation of
        # bfloat16 takes over three times as long.
        bias = None if bias is None else bias.float()
        return functional.linear(x.float(), weight.float(), bias).to(x.dtype)
    is_trained = weight.requires_grad or (bias is not None and bias.requires_grad)
    if is_trained or weight.dtype != torch.float32 or not is_fast or not x.numel():
        return functional.linear(x, weight, bias)
    if not x.requires_grad:
        return _onednn(x.contiguous(), weight.contiguous(), bias)
    return torch.as_tensor(_Product.apply(x, weight, bias))  # type: ignore[no-untyped-call]


def is_large(weight: Tensor) -> bool:
    """Whether the faster products pay for this matrix."""
    return min(weight.shape) >= _WORTH_PACKING


class _Product(torch.autograd.Function):
    """Gives gradients to the input alone."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: Any) -> torch.Tensor:
        ctx.save_for_backward(weight)
        return _onednn(x.contiguous(), weight.contiguous(), bias)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return times_transposed(gradient, ctx.saved_tensors[0].T), None, None


def use_plain_weights(module: torch.nn.Module) -> None:
    """Let the large linear layers below `module` use oneDNN, without repacking their weights."""
    for child in module.modules():
        if type(child) is torch.nn.Linear and is_large(child.weight):
            child.__class__ = Linear


def gelu_of(layer: torch.nn.Module, x: Tensor, approximate: Gelu = "none") -> Tensor:
    """A linear layer and GELU, in one kernel where that is quicker. With AVX2 alone, oneDNN's fused
    kernel takes a fifth longer than the two apart."""
    is_fast = isinstance(layer, FastLinear) and not is_hooked(layer)
    if is_fast and has_avx512():
        return torch.as_tensor(layer(x, gelu=approximate))
    y: Tensor = layer(x)
    if not is_fast or approximate == "none" or y.dtype != torch.float32:
        return functional.gelu(y, approximate=approximate)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which torch computes in three fifths of the time.
    gate = torch.addcmul(y.new_tensor(_GELU_SLOPE), y, y, value=_GELU_SLOPE * _GELU_CUBIC)
    return gate.mul_(y).sigmoid_().mul_(y)


def in_lanes(compute: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """`compute(*batch)` without gradients, for a function that is safe to call from threads.

    Each part of the batch gets a *lane*: a thread of its own, with a share of the cores. That pays
    in bfloat16, where oneDNN spreads a product of a few hundred tokens poorly over cores.
    """
    infer, threads = torch.inference_mode()(compute), torch.get_num_threads()
    count = math.gcd(len(batch[0]), threads)  # Equal shares, so that no core is left idle.
    if count == 1 or not batch[0].is_cpu or not _can_share_out(threads):
        return infer(*batch)
    with ExitStack() as stack:
        lanes = [stack.enter_context(ThreadPoolExecutor(1, "calib-lane")) for _ in range(count)]
        for lane in lanes:
            lane.submit(_keep_to, threads // count).result()
        torch.set_num_threads(threads)  # Any new thread starts with the latest number that was set.
        shares = zip(lanes, *(tensor.chunk(count) for tensor in batch), strict=True)
        running = [lane.submit(infer, *share) for lane, *share in shares]
        return torch.cat([one.result() for one in running])


def _can_share_out(threads: int) -> bool:
    """Only OpenMP keeps a thread count for each caller. If it has pinned the caller to a core,
    every lane would inherit that core."""
    is_pinned = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < threads
    return torch.backends.openmp.is_available() and not is_pinned


def _keep_to(threads: int) -> None:
    torch.get_num_threads()  # Or torch would overwrite the number at this thread's first operation.
    torch.set_num_threads(threads)
