"""A network in a user's hands: its layers are torch's own, and yet it keeps most of its speed."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode, has_torch_function

from calib.nn.kernels import FastLinear, Linear, is_large, linear


@torch.inference_mode(False)
def use_ordinary_linears(root: nn.Module) -> None:
    """Undo `use_fast_linears`. A subclass would not do, because many tools find their layers by
    `type(layer) is nn.Linear`, and pass over the others without a word."""
    for layer in root.modules():
        if type(layer) is FastLinear:
            weight = layer.weight.to_dense()
            del layer.weight
            layer.weight = nn.Parameter(weight, requires_grad=False)
        if type(layer) in (FastLinear, Linear):
            layer.__class__ = nn.Linear


def fast_products(device: str) -> AbstractContextManager[Any]:
    """Gives ordinary layers the CPU's faster products, unless the user's own autocast or function
    mode is waiting for those calls."""
    is_watched = torch.is_autocast_enabled("cpu") or has_torch_function((torch.empty(0),))
    return _FastProducts() if device == "cpu" and not is_watched else nullcontext()


class _FastProducts(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.linear and not kwargs and _are_plain(*args):
            return linear(*args)
        return func(*args, **kwargs or {})


def _are_plain(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> bool:
    """A subclass of tensors, such as torchao's, has a product of its own."""
    own = [weight] if bias is None else [weight, bias]
    return (
        all(type(one) in (Tensor, nn.Parameter) and one.dtype == x.dtype for one in (x, *own))
        and all(one.layout == torch.strided and one.is_contiguous() for one in own)
        and weight.ndim == 2
        and (bias is None or bias.shape == weight.shape[:1])
        and x.ndim > 1
        and x.numel() > 0
        and is_large(weight)
    )
