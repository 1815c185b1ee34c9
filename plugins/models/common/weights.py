"""From a checkpoint's tensors to torch, and back to the arrays of a sample."""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch.nn import functional
from torch.nn.modules.module import register_module_parameter_registration_hook

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.files.arrays import BFLOAT16, Array
from calib.files.checkpoint import Checkpoint
from calib.nn.kernels import pack_float32_linears

M = TypeVar("M", bound=torch.nn.Module)
Tensors = Callable[[str], torch.Tensor]


def to_torch(array: Array, device: str = "cpu") -> torch.Tensor:
    array = np.require(array, requirements=["C", "W"])
    if array.dtype == BFLOAT16:
        tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    else:
        tensor = torch.from_numpy(array)
    if device.startswith("cuda"):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu().contiguous()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16)).view(BFLOAT16)
    return np.asarray(tensor)


class Weights:
    """The tensors of a checkpoint under one prefix, read one at a time onto a device."""

    def __init__(self, checkpoint: Checkpoint, runtime: Runtime, prefix: str = "") -> None:
        self.checkpoint, self.runtime, self.prefix = checkpoint, runtime, prefix

    def __call__(self, name: str) -> torch.Tensor:
        stored = self.checkpoint.tensor(self.prefix + name).read()
        return to_torch(stored).to(self.runtime.device, self.runtime.torch_dtype)

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint.weight_map

    def under(self, prefix: str) -> "Weights":
        return Weights(self.checkpoint, self.runtime, self.prefix + prefix)

    def in_float32(self) -> "Weights":
        return Weights(self.checkpoint, Runtime(self.runtime.device), self.prefix)

    def table(self, name: str) -> Callable[[Array], torch.Tensor]:
        """Looks up rows in the file, so that a token table is never loaded."""
        stored, runtime = self.checkpoint.tensor(self.prefix + name), self.runtime

        def look_up(ids: Array) -> torch.Tensor:
            if ids.max(initial=0) >= stored.shape[0]:
                raise CalibError(
                    f"The tokenizer gave id {ids.max()}, and {name} has {stored.shape[0]} rows. "
                    "They belong to different models; check model.checkpoint and model.base."
                )
            return to_torch(stored.map()[ids], runtime.device).to(runtime.torch_dtype)

        return look_up


def linear(tensors: Tensors, name: str) -> Callable[[torch.Tensor], torch.Tensor]:
    weight, bias = tensors(f"{name}.weight"), tensors(f"{name}.bias")
    return lambda x: functional.linear(x, weight, bias)


def layer_norm(tensors: Tensors, name: str, eps: float) -> Callable[[torch.Tensor], torch.Tensor]:
    weight, bias = tensors(f"{name}.weight"), tensors(f"{name}.bias")
    return lambda x: functional.layer_norm(x, weight.shape, weight, bias, eps)


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's settings for a transformers config, less any that choose which code runs."""
    ignored = re.compile(r"^_|model_type|architectures|auto_map|implementation|kernel")
    return {key: copy.deepcopy(value) for key, value in config.items() if not ignored.search(key)}


def _without_data(module: object, name: str, value: torch.Tensor) -> Any:
    return torch.nn.Parameter(value.to("meta"), requires_grad=False)


def load_module(build: Callable[[], M], tensors: Tensors) -> M:
    """A transformers module with these weights, built without first making random ones."""
    with register_module_parameter_registration_hook(_without_data):
        module = build()
    weights = {}
    for name, expected in module.state_dict().items():
        weights[name] = tensors(name)
        if weights[name].shape != expected.shape:
            raise CalibError(
                f"The tensor {name} has shape {list(weights[name].shape)}, and the configuration "
                f"implies {list(expected.shape)}. Check model.checkpoint and model.base."
            )
    module.load_state_dict(weights, assign=True)
    module.to(next(iter(weights.values())).device).eval()
    weights.clear()
    pack_float32_linears(module)
    return module
