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
from calib.files.compact import ROTATED, PackedArray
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
        return self._rotation_on(self.shift_and_factors.device)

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

    def as_integers(self, x: Tensor) -> tuple[Tensor, Tensor | None, Tensor]:
        """int8 levels, the level that their zero stands for if that is not zero, and the scale."""
        centred = self.formed(x.float() - self.shift)
        scale = self.scale(centred)
        levels = centred.div_(scale).round_().contiguous()
        if self.is_rotated:
            return levels.to(torch.int8), None, scale
        middle = levels.amin(_axes_of_a_sample(x), keepdim=True).clamp_(max=0).add_(128)
        # Where both ends are rounded outwards there are 257 levels. ONNX Runtime drops the top one.
        return levels.sub_(middle).clamp_(max=127).to(torch.int8), middle, scale

    def plain_rounded(self, x: Tensor) -> Tensor:
        """What the rounding makes of `x`, for a layer that holds the plain weight."""
        return self._rotate(self.rounded(x)) / self.factors.to(x)

    def scale(self, centred: Tensor) -> Tensor:
        """The step between two levels. A batch's samples never share it."""
        if self.is_rotated:
            step = centred.abs().amax(-1, keepdim=True) / TOKEN_LEVELS
        else:
            axes = _axes_of_a_sample(centred)
            least, most = centred.amin(axes, keepdim=True), centred.amax(axes, keepdim=True)
            step = (most.clamp(min=0) - least.clamp(max=0)) / 255
        return step.clamp(min=SMALLEST_SCALE)

    def _rotate(self, x: Tensor) -> Tensor:
        if not self.is_rotated:
            return x
        rotation = self._rotation_on(x.device).to(x.dtype)
        return (x.reshape(-1, len(rotation)) @ rotation).view(x.shape)

    def _rotation_on(self, device: torch.device) -> Tensor:
        return _hadamard(math.gcd(self.shift_and_factors.shape[1], _ROTATED_TOGETHER), device)


def _axes_of_a_sample(x: Tensor) -> tuple[int, ...]:
    return tuple(range(min(1, x.ndim - 1), x.ndim))


@cache
@torch.inference_mode(False)  # The cached matrix may later take part in a gradient.
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1, device="cpu")
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], device="cpu") / math.sqrt(2)
    while len(matrix) < size:
        matrix = torch.kron(pair, matrix)
    return matrix.to(device)
