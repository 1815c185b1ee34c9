"""The form in which a W8A8 layer takes its input: shifted, smoothed, perhaps rotated, and rounded.

With the shift μ, the factors f and the rotation H, the layer stores W' = (W / f) H and computes

    y = round(((x - μ) f) H) W'ᵀ + ((μ f) H) W'ᵀ + b

which is x Wᵀ + b but for the rounding. The scale of that rounding is found anew at each call.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Self

import torch
from torch import Tensor

from calib.files.arrays import StoredArray
from calib.files.compact import PackedArray
from calib.nn.blocks import ROTATED
from calib.nn.tensors import to_torch

_ROTATED_TOGETHER = 32  # channels. Larger blocks take longer, and round hardly any better.
TOKEN_LEVELS = 127
SMALLEST_SCALE = 1e-30
"""It keeps a token of zeros from being divided by zero."""


@dataclass(frozen=True, eq=False)
class InputForm:
    shift_and_factors: Tensor
    """float32 [2, width], as it is stored."""
    is_rotated: bool
    """A rotated input has a scale for each token. Any other has one for all its tokens."""

    @classmethod
    def unchanged(cls, width: int, type: str) -> Self:
        """The form for a layer whose inputs were never seen."""
        return cls(torch.stack([torch.zeros(width), torch.ones(width)]), type == ROTATED)

    @classmethod
    def of(cls, stored: StoredArray, device: str = "cpu") -> Self | None:
        if not isinstance(stored, PackedArray) or stored.input_form is None:
            return None
        return cls(to_torch(stored.input_form.read(), device), stored.kind == ROTATED)

    @property
    def shift(self) -> Tensor:
        return self.shift_and_factors[0]

    @property
    def factors(self) -> Tensor:
        return self.shift_and_factors[1]

    @property
    def rotation(self) -> Tensor:
        """The orthogonal and symmetric matrix that turns each run of neighbouring channels."""
        return _hadamard(math.gcd(len(self.shift), _ROTATED_TOGETHER))

    def equals(self, other: Self | None) -> bool:
        if other is None or other.is_rotated != self.is_rotated:
            return False
        return torch.equal(self.shift_and_factors, other.shift_and_factors)

    def formed(self, x: Tensor) -> Tensor:
        """Inputs as the stored matrix takes them."""
        return self._rotate(x * self.factors.to(x))

    def formed_weight(self, weight: Tensor) -> Tensor:
        return self._rotate(weight / self.factors.to(weight))

    def plain_weight(self, formed: Tensor) -> Tensor:
        """The matrix that does to plain inputs what the stored one does to formed inputs."""
        return self._rotate(formed) * self.factors.to(formed)

    def rounded(self, x: Tensor) -> Tensor:
        """`formed(x)`, after rounding to 8 bits as ONNX Runtime does."""
        shift = self.shift.to(x.device)
        centred = self.formed(x.float() - shift)
        scale = self.scale(centred)
        return (centred.div_(scale).round_().mul_(scale) + self.formed(shift)).to(x.dtype)

    def plain_rounded(self, x: Tensor) -> Tensor:
        """What the rounding makes of `x`, for a layer that holds the plain weight."""
        return self._rotate(self.rounded(x)) / self.factors.to(x)

    def scale(self, centred: Tensor) -> Tensor:
        """The step between two levels. A batch's samples never share it."""
        if self.is_rotated:
            step = centred.abs().amax(-1, keepdim=True) / TOKEN_LEVELS
        else:
            axes = tuple(range(min(1, centred.ndim - 1), centred.ndim))
            least, most = centred.amin(axes, keepdim=True), centred.amax(axes, keepdim=True)
            step = (most.clamp(min=0) - least.clamp(max=0)) / 255
        return step.clamp(min=SMALLEST_SCALE)

    def _rotate(self, x: Tensor) -> Tensor:
        if not self.is_rotated:
            return x
        rotation = self.rotation.to(x)
        return (x.reshape(-1, len(rotation)) @ rotation).view(x.shape)


@cache
@torch.inference_mode(False)  # The cached matrix may later take part in a gradient.
def _hadamard(size: int) -> Tensor:
    if size == 1:
        return torch.ones(1, 1, device="cpu")
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu") / math.sqrt(2)
    return torch.kron(pair, _hadamard(size // 2))
