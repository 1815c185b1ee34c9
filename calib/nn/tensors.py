"""Tensors to and from NumPy's arrays, and ways to pick tokens that keep a stage exportable."""

from collections.abc import Mapping

import numpy as np
import torch

from calib.files.arrays import BFLOAT16, Array

Tensors = Mapping[str, torch.Tensor]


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


def take(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Of each sample's `values` [batch, n, ...], those at its own `places` [batch, m]."""
    return values[torch.arange(values.shape[0], device=values.device)[:, None], places]


def places_of(mask: torch.Tensor, count: int) -> torch.Tensor:
    """[batch, count]: where each row of `mask` is true. Unlike `nonzero`, its shape is known."""
    earlier = torch.arange(count, device=mask.device)[:, None]
    return (mask.cumsum(1)[:, None] <= earlier).sum(2)


def spread(values: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Place `values` [batch, n, ...] in order at the n true places of `mask`. The other places get
    arbitrary ones of them, so the caller must mask those."""
    return take(values, (mask.cumsum(1) - 1).clamp(min=0))
