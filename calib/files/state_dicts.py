"""Pickled state dicts, as torch saves them. Only tensors are unpickled."""

from pathlib import Path
from typing import TYPE_CHECKING
from zipfile import is_zipfile

import numpy as np

from calib.base.errors import DamagedDataError
from calib.files.arrays import BFLOAT16, ComputedArray, ForeignArray, StoredArray

if TYPE_CHECKING:
    from torch import Tensor


def read_state_dict(path: Path) -> dict[str, StoredArray]:
    import torch

    is_archive = is_zipfile(path)  # Otherwise it is cut off, or in the format before torch 1.6.
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        return {name: _stored(path, tensor.detach()) for name, tensor in state.items()}
    except Exception:  # Whatever the cause, torch's advice is to allow arbitrary code.
        raise DamagedDataError(
            f"{path} holds more than tensors by their names, such as a trainer's state or a "
            "quantizer's objects. Save the state_dict() of the float module alone."
            if is_archive
            else f"{path} is damaged, or holds more than tensors. Restore it."
        ) from None


def _stored(path: Path, tensor: "Tensor") -> StoredArray:
    import torch

    if tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1):
        kind = str(tensor.dtype).removeprefix("torch.")
        return ForeignArray(path, 0, np.dtype(np.uint8), tuple(tensor.shape), kind, tensor.numel())
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array = tensor.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else tensor.numpy()
    return ComputedArray(path, 0, array.dtype, array.shape, array.view)
