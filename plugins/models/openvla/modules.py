"""OFT's extra modules, which are pickled state dicts beside the weights."""

import torch

from calib.base.errors import CalibError, DamagedDataError
from calib.base.runtime import Runtime
from calib.files.checkpoint import Checkpoint


class PickledModule:
    """Gives its tensors by name. Only tensors are unpickled."""

    def __init__(self, checkpoint: Checkpoint, name: str, runtime: Runtime) -> None:
        self._path, self._runtime = checkpoint.path(name), runtime
        try:
            state = torch.load(self._path, map_location="cpu", weights_only=True)
            self.tensors = {key.removeprefix("module."): value for key, value in state.items()}
        except Exception:  # Whatever the cause, torch's advice is to allow arbitrary code.
            raise DamagedDataError(
                f"{self._path} is damaged, or holds more than tensors. Download it again."
            ) from None

    def __call__(self, name: str) -> torch.Tensor:
        if name not in self.tensors:
            raise CalibError(f"{self._path} lacks the tensor {name}. Use a complete checkpoint.")
        tensor: torch.Tensor = self.tensors[name]
        return tensor.to(self._runtime.device, self._runtime.torch_dtype)
