"""OpenVLA's small modules: the projectors into the language model, and OFT's head after it."""

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.tensor_index import TensorIndex
from calib.nn.kernels import gelu_of


class Projector(nn.Module):
    """`fc1`, `fc2` and so on, with a GELU between each two."""

    def __init__(self, tensors: TensorIndex, path: str, layers: int) -> None:
        super().__init__()
        for name in (f"fc{number + 1}" for number in range(layers)):
            outputs, inputs = tensors.shape(f"{path}.{name}.weight")
            self.add_module(name, nn.Linear(inputs, outputs))

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.children()
        for linear in hidden:
            x = gelu_of(linear, x)
        return torch.as_tensor(last(x))


class Regressor(nn.Module):
    """OFT's head, which turns the joined hidden states of one action's tokens into that action.
    With diffusion it gives the action's noise."""

    def __init__(self, tensors: TensorIndex, path: str) -> None:
        super().__init__()
        width, inputs = tensors.shape(f"{path}.fc1.weight")
        self.layer_norm1, self.fc1 = nn.LayerNorm(inputs), nn.Linear(inputs, width)
        self.mlp_resnet_blocks = nn.ModuleList(ResidualBlock(width) for _ in range(2))
        self.layer_norm2, self.fc2 = nn.LayerNorm(width), nn.Linear(width, inputs // width)

    def forward(self, x: Tensor) -> Tensor:
        if x.shape[-1:] != self.layer_norm1.normalized_shape:
            raise CalibError(
                "The action head is for another action width than the statistics are. "
                "Use the head and the statistics of one training run."
            )
        x = self.fc1(self.layer_norm1(x)).relu()
        for block in self.mlp_resnet_blocks:
            x = block(x)
        return torch.as_tensor(self.fc2(self.layer_norm2(x)))


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ffn = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return torch.as_tensor(x + self.ffn(x))
