"""A Hessian, with the factor and the updates that GPTQ takes from it.

With H = L Lᵀ, columns are rounded from the last to the first. The strongest inputs come last in L,
so that the most columns are left to make up for them.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.nn.pieces import panel_size
from calib.quantize.ggml.algebra import as_factor, cholesky, solve

WIDEST = 20_000
"""The most inputs for GPTQ. A wider matrix's Hessian would take more memory than its block."""
_NEIGHBOURS = 8
_MOSTLY = 0.8


@dataclass(frozen=True)
class Step:
    """The columns that are rounded at once, and the update after them. Each slice is of places in
    the factor's order. `pull` times the errors of `done` is added to the targets of `coming`.
    For rough statistics, `pull` may be bfloat16."""

    own: slice
    done: slice
    coming: slice
    pull: Tensor


class InputStatistics:
    """Makes rounding minimise |X Qᵀ - X Wᵀ|² + λ |Q - W|², over the rounded matrix Q.

    `gram` is the Hessian XᵀX. λ, the `ridge`, is `damping` times the mean of its diagonal.
    `roughly` lets the updates, and the second half of the correction, be multiplied in bfloat16.
    """

    def __init__(self, gram: Tensor, damping: float = 0.02, roughly: bool = False) -> None:
        if not gram.sum(0).isfinite().all():
            raise CalibError("Its inputs overflow or are NaN. Check the data and weights.")
        self.hessian, self.damping, self.roughly = gram.float(), damping, roughly
        self.ridge = damping * float(self.hessian.diagonal().cpu().double().mean()) or 1.0
        self._factors: dict[int, tuple[Tensor, Tensor]] = {}
        self._steps: dict[int, list[Step]] = {}

    def factor(self, run: int = 1) -> tuple[Tensor, Tensor]:
        """The columns by rising energy, and the Cholesky factor L of XᵀX + λI in that order.

        Runs of `run` columns stay together, and a shorter last one comes first.
        """
        if run not in self._factors:
            energy = self.hessian.diagonal()
            columns, whole = torch.arange(len(energy), device=energy.device), len(energy) // run
            ranks = energy[: whole * run].view(whole, run).sum(1).argsort(stable=True)
            runs = columns[: whole * run].view(whole, run)[ranks]
            order = torch.cat([columns[whole * run :], runs.flatten()])
            lower, size = torch.empty_like(self.hessian), panel_size(len(order), order.device)
            for start in range(0, len(order), size):  # Only the lower half is read.
                rows, end = self.hessian[order[start : start + size]], start + size
                lower[start:end, :end] = rows.gather(1, order[:end].expand(len(rows), -1))
            lower.diagonal().add_(self.ridge)
            if not cholesky(lower):
                raise CalibError(f"damping={self.damping} is too small for these inputs. Raise it.")
            self._factors[run] = order, lower
        return self._factors[run]

    @cached_property
    def places(self) -> Tensor:
        """Each column's place in the factor's order."""
        return self.factor()[0].argsort()

    @cached_property
    def energy_left(self) -> Tensor:
        """L_jj² for each column j: what its squared error costs once others have made up for it."""
        return self.factor()[1].diagonal().square()[self.places]

    @cached_property
    def moves_weights(self) -> bool:
        """Whether GPTQ moves the weights by much, which it does where it removes much error."""
        return bool(self.energy_left.mean() < _MOSTLY * self.hessian.diagonal().mean())

    def steps(self, most: int) -> list[Step]:
        """GPTQ in at most this many steps, in the order in which they are taken.

        Updates wait until they are needed, so that most of the work is in a few large products.
        After step n, the errors of the last k steps go to the next k, where k is the largest power
        of two that divides n. Each step's errors thus reach each later step exactly once.
        """
        if most not in self._steps:
            lower, steps = self.factor()[1], []
            cuts = _cuts(lower, most)[::-1]
            for n in range(1, len(cuts)):
                ahead = cuts[n : n + (k := n & -n) + 1]
                done, coming = slice(cuts[n], cuts[n - k]), slice(ahead[-1], cuts[n])
                pull = lower[done, coming].T.clone(memory_format=torch.contiguous_format)
                for end, start in pairwise(ahead):
                    own = pull[start - coming.start : end - coming.start]
                    solve(lower[start:end, start:end].T, own, upper=True)
                pull = as_factor(pull, self.roughly)
                steps.append(Step(slice(cuts[n], cuts[n - 1]), done, coming, pull))
            self._steps[most] = steps
        return self._steps[most]

    def correction(self, shortfall: Tensor) -> Tensor:
        """((XᵀX + λI)⁻¹ XᵀD)ᵀ, given XᵀD: the change of W whose outputs come nearest to D."""
        order, lower = self.factor()
        whitened = solve(lower, shortfall[order])
        change = solve(lower.T, whitened, upper=True, roughly=self.roughly)
        return change.index_select(0, self.places).T


def _cuts(lower: Tensor, most: int) -> list[int]:
    """Where the steps begin and end.

    Columns of one step cannot make up for each other, which costs the squares of L between them.
    Where those are about e each, a step of s columns costs e s² / 2. The sum is least if every step
    has an equal share of Σ √e.
    """
    width = len(lower)
    if width <= most:
        return list(range(width + 1))
    columns = torch.arange(width, device=lower.device)[:, None]
    before = columns - torch.arange(1, _NEIGHBOURS + 1, device=lower.device)
    near = lower.gather(1, before.clamp(min=0)) * (before >= 0)
    sums = (near.norm(dim=1) / columns[:, 0].clamp(1, _NEIGHBOURS).sqrt()).cpu().cumsum(0)
    shares = sums[-1] * torch.arange(most, device=sums.device) / most
    return sorted({*torch.searchsorted(sums, shares).tolist(), width})
