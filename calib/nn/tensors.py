"""Between NumPy's arrays and torch's tensors, bfloat16 included."""

import numpy as np
import torch

from calib.files.arrays import BFLOAT16, Array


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
