"""An engine that runs a network only through `torch.export`, to show that its stages export."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch
from torch import Tensor
from torch.export import Dim

from calib.base.errors import first_line
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.nn.tensors import Tensors
from calib.testing.promises import UnmetError

# These tensors do not grow with the instruction, and tracing is quicker with fixed shapes.
_FIXED = ("pixels", "pictures", "noise", "actions", "states", "slots", "modulations")


class _Stage(torch.nn.Module):
    def __init__(self, network: Network, name: str) -> None:
        super().__init__()
        self.network, self.name = network, name

    def forward(self, tensors: Tensors) -> dict[str, Tensor]:
        return dict(getattr(self.network, self.name)(tensors))


class ExportingEngine(TorchEngine):
    """Exports each stage at its first call, and from then on runs only the exported program."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.programs: dict[str, Callable[[Tensors], dict[str, Tensor]]] = {}

    def acting(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return torch.no_grad()

    def embed(self, inputs: Tensors) -> dict[str, Tensor]:
        return self._run("embed", inputs)

    def prefill(self, inputs: Tensors) -> dict[str, Tensor]:
        return self._run("prefill", inputs)

    def step(self, context: Tensors) -> dict[str, Tensor]:
        return self._run("step", context)

    def _run(self, name: str, tensors: Tensors) -> dict[str, Tensor]:
        # Export would take two names of one tensor for a single input.
        tensors = {key: tensor.clone() for key, tensor in tensors.items()}
        free = {
            key: None if key in _FIXED else dict.fromkeys(range(1, tensor.ndim), Dim.AUTO)
            for key, tensor in tensors.items()
        }
        try:
            if name not in self.programs:
                stage = _Stage(self.network, name)
                program = torch.export.export(stage, (tensors,), dynamic_shapes=(free,))
                self.programs[name] = program.module()
            return self.programs[name](tensors)
        except Exception as error:
            raise UnmetError(f"`{name}` fails: {first_line(error).rstrip('.')}") from error
