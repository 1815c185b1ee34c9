"""GPTQ decides each weight once, and moves the undecided ones to make up for it. This starts from
a matrix that is rounded already. It then gives each weight in turn the level that is best while all
the others stay, so the error of the outputs can only fall, as in QuantEase (Behdin et al., 2023).
"""

import torch
from pydantic import PositiveInt

from calib.plugin import Grid, Method, Options, Statistics, round_matrix

PANEL = 64  # Columns whose changes reach the others in one product.


class DescentOptions(Options):
    passes: PositiveInt = 2


class Descent(Method):
    options: DescentOptions
    needs = ("energy", "hessian")

    def round(self, weight: torch.Tensor, type: str, statistics: Statistics) -> torch.Tensor:
        """Minimise tr((Q - W) H (Q - W)ᵀ) over the rounded matrix Q. Its rows are independent."""
        start = round_matrix(weight, type, importance=statistics.energy)
        grid = Grid(start, type, weight.shape[1])
        hessian = statistics.hessian
        hessian.diagonal().add_(statistics.inputs.ridge)  # An input may be zero in every frame.

        rounded = grid.values
        slope = (rounded - weight) @ hessian  # Half the gradient of the error.
        for _ in range(self.options.passes):
            for first in range(0, weight.shape[1], PANEL):
                panel = slice(first, first + PANEL)
                before = rounded[:, panel].clone()
                descend(rounded, slope[:, panel].clone(), hessian[panel, panel], grid, first)
                slope += (rounded[:, panel] - before) @ hessian[panel]
        return grid.pack(rounded)


def descend(
    rounded: torch.Tensor, slope: torch.Tensor, hessian: torch.Tensor, grid: Grid, first: int
) -> None:
    """Choose one panel's columns again, in place. `slope` and `hessian` are the panel's own."""
    for n in range(len(hessian)):
        column = rounded[:, first + n]
        # Along one weight the error is a parabola, so the level nearest to its vertex is best.
        best = grid.nearest(column - slope[:, n] / hessian[n, n], first + n)
        slope.addr_(best - column, hessian[n])
        column.copy_(best)
