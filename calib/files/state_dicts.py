"""Pickled state dicts, as torch saves them. Only tensors are unpickled."""

from pathlib import Path

from calib.base.errors import DamagedDataError
from calib.files.arrays import BFLOAT16, ComputedArray, StoredArray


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
    return {name: ComputedArray(path, 0, a.dtype, a.shape, a.view) for name, a in arrays.items()}
