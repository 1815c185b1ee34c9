"""Pickled state dicts, as torch saves them. Only tensors are unpickled."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from calib.base.errors import DamagedDataError
from calib.files.arrays import BFLOAT16, Array, StoredArray


@dataclass(frozen=True)
class _Mapped(StoredArray):
    values: Array

    def map(self) -> Array:
        return self.values

    def read(self) -> Array:
        return np.array(self.values)


def read_state_dict(path: Path) -> dict[str, StoredArray]:
    import torch

    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        arrays = {
            name: tensor.detach().view(torch.int16).numpy().view(BFLOAT16)
            if tensor.dtype == torch.bfloat16
            else tensor.detach().numpy()
            for name, tensor in state.items()
        }
    except Exception:  # Whatever the cause, torch's advice is to allow arbitrary code.
        raise DamagedDataError(
            f"{path} is damaged, or holds more than tensors. Download it again."
        ) from None
    return {name: _Mapped(path, 0, a.dtype, a.shape, a) for name, a in arrays.items()}
