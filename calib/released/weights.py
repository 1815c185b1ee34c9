"""Reading tensors one by one, for plugins whose `Decoder` or embedder does that itself."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from calib.base.runtime import Runtime
from calib.files.arrays import Array, StoredArray
from calib.files.checkpoint import Checkpoint
from calib.files.quantized import require_float
from calib.nn.building import settings_of, without_weights
from calib.nn.tensors import to_numpy, to_torch
from calib.policy.weights import Read as Tensors
from calib.policy.weights import fill

__all__ = [
    "Tensors",
    "Weights",
    "layer_norm",
    "linear",
    "load_module",
    "settings_of",
    "to_numpy",
    "to_torch",
]
M = TypeVar("M", bound=torch.nn.Module)


class Weights:
    def __init__(self, checkpoint: Checkpoint, runtime: Runtime, prefix: str = "") -> None:
        self.checkpoint, self.runtime, self.prefix = checkpoint, runtime, prefix

    def __call__(self, name: str) -> Tensor:
        return self._placed(self._stored(name).read())

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.weight_map

    def under(self, prefix: str) -> "Weights":
        return Weights(self.checkpoint, self.runtime, self.prefix + prefix)

    def in_float32(self) -> "Weights":
        return Weights(self.checkpoint, Runtime(self.runtime.device), self.prefix)

    def table(self, name: str) -> Callable[[Array], Tensor]:
        return lambda ids: self._placed(self._stored(name).map()[ids])

    def _stored(self, name: str) -> StoredArray:
        stored = self.checkpoint.tensor(self.prefix + name)
        if name.endswith("weight"):
            require_float(self.checkpoint.label, self.prefix + name, stored)
        return stored

    def _placed(self, array: Array) -> Tensor:
        return to_torch(array).to(self.runtime.device, self.runtime.torch_dtype)


def linear(tensors: Tensors, name: str) -> Callable[[Tensor], Tensor]:
    weight, bias = tensors(f"{name}.weight"), tensors(f"{name}.bias")
    return lambda x: functional.linear(x, weight, bias)


def layer_norm(tensors: Tensors, name: str, eps: float) -> Callable[[Tensor], Tensor]:
    weight, bias = tensors(f"{name}.weight"), tensors(f"{name}.bias")
    return lambda x: functional.layer_norm(x, weight.shape, weight, bias, eps)


def load_module(build: Callable[[], M], tensors: Tensors) -> M:
    with without_weights():
        module = build()
    fill(module, tensors)
    return module.to(next(module.parameters()).device).eval()
