"""Chooses each weight's code so that it makes up for the errors of those chosen before it.

This is the rule of GPTQ (Frantar et al., 2022) in the equivalent form of LDLQ (Chee et al., 2023),
which needs one Cholesky factor and no inverse.
"""

from collections.abc import Sequence

import torch

from calib.base.errors import CalibError
from calib.nn.kernels import times_transposed

_BLOCK = 128


class Compensator:
    def __init__(self, gram: torch.Tensor, damping: float) -> None:
        """`gram` is the sum of x xᵀ over the inputs of the matrices that will be rounded."""
        energy = gram.diagonal()
        # Rounding walks this order backwards, so the strongest inputs have the most left to help.
        self._order = energy.argsort(stable=True)
        ordered = gram[self._order[:, None], self._order]
        ordered.diagonal().add_(damping * float(energy.mean()) or 1.0)
        factor, failed = torch.linalg.cholesky_ex(ordered)
        if failed:
            raise CalibError(f"damping={damping} is too small for these inputs. Raise it.")
        self._feedback = factor.div_(factor.diagonal().clone()).T

    def codes(
        self, weight: torch.Tensor, scale: torch.Tensor, offset: torch.Tensor, levels: Sequence[int]
    ) -> torch.Tensor:
        """uint8 codes, for values of offset + scale × levels[code]. All are [outputs, inputs]."""
        weight, scale, offset = (matrix.T[self._order] for matrix in (weight, scale, offset))
        values = weight.new_tensor(levels)
        boundaries = (values[1:] + values[:-1]) / 2
        codes = torch.empty_like(weight, dtype=torch.uint8)
        errors = torch.empty_like(weight)
        for end in range(len(weight), 0, -_BLOCK):
            start = max(0, end - _BLOCK)
            wanted = weight[start:end] - offset[start:end]
            carried = wanted + self._feedback[start:end, end:] @ errors[end:]
            per_level = (1 / scale[start:end]).nan_to_num(posinf=0, neginf=0)
            for column in reversed(range(start, end)):
                row, done = column - start, slice(column + 1, end)
                target = torch.addmv(carried[row], errors[done].T, self._feedback[column, done])
                code = torch.bucketize(target * per_level[row], boundaries)
                codes[column] = code
                torch.addcmul(
                    wanted[row], scale[column], values[code], value=-1, out=errors[column]
                )
        return codes[self._order.argsort()].T.contiguous()


def gram_matrix(inputs: torch.Tensor) -> torch.Tensor:
    columns = inputs.T.contiguous()
    return times_transposed(columns, columns)
