"""The Hessian XᵀX of a matrix's inputs, and its factors. Matrices with one input share them."""

import torch

from calib.base.errors import CalibError
from calib.nn.kernels import times_transposed

WIDEST = 20_000
"""The most inputs for GPTQ. A wider matrix's Hessian would take more memory than its block."""
_PANEL = 256


def gram_matrix(
    inputs: torch.Tensor, other: torch.Tensor | None = None, added_to: torch.Tensor | None = None
) -> torch.Tensor:
    """XᵀX for inputs X of [tokens, width], or XᵀD if `other` is D. To sum XᵀX over batches in
    place, give the sum so far as `added_to`."""
    columns = inputs.T.float().contiguous()
    if other is not None:
        return times_transposed(columns, other.T.float())
    gram = columns.new_zeros(len(columns), len(columns)) if added_to is None else added_to
    for start in range(0, len(columns), _PANEL):  # It is symmetric, so half is copied.
        panel, rest = slice(start, start + _PANEL), slice(start + _PANEL, None)
        gram[start:, panel] += times_transposed(columns[start:], columns[panel])
        gram[panel, rest] = gram[rest, panel].T
    return gram


class InputStatistics:
    """Makes rounding minimise |X Qᵀ - X Wᵀ|² + λ |Q - W|², over the rounded matrix Q.

    `gram` is the Hessian XᵀX. λ, the `ridge`, is `damping` times the mean of its diagonal.
    """

    def __init__(self, gram: torch.Tensor, damping: float = 0.02) -> None:
        if not gram.sum(0).isfinite().all():
            raise CalibError("Its inputs overflow or are NaN. Check the data and weights.")
        self.hessian, self.damping = gram.float(), damping
        self.ridge = damping * float(self.hessian.diagonal().cpu().double().mean()) or 1.0
        self._factors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._feedback: dict[tuple[int, int], list[torch.Tensor]] = {}

    def factor(self, run: int = 1) -> tuple[torch.Tensor, torch.Tensor]:
        """The columns by rising energy, and the Cholesky factor L of XᵀX + λI in that order.

        Runs of `run` columns stay together, and a shorter last one comes first.
        """
        if run not in self._factors:
            energy = self.hessian.diagonal()
            runs = torch.arange(len(energy), device=energy.device).split(run)
            whole = len(energy) // run
            ranks = energy[: whole * run].view(whole, run).sum(1).argsort(stable=True)
            order = torch.cat([*runs[whole:], *(runs[rank] for rank in ranks.tolist())])
            ordered = self.hessian[order]
            for rows in ordered.split(_PANEL):  # Quicker than one index for both axes.
                rows.copy_(rows.index_select(1, order))
            ordered.diagonal().add_(self.ridge)
            self._factors[run] = order, self._cholesky(ordered)
        return self._factors[run]

    def feedback(self, share: int, fewest: int = 1) -> list[torch.Tensor]:
        """GPTQ's updates, for steps that each round 1/`share` of the remaining columns at once.

        Each step has a matrix of [remaining columns, the step's columns]. That times the step's
        rounding errors is added to the values that the remaining columns aim at.
        """
        if (share, fewest) not in self._feedback:
            lower, pulls = self.factor()[1], []
            pull, end = torch.empty_like(lower), len(lower)
            while end:
                own = slice(max(0, end - max(fewest, end // share)), end)
                pull[own, end:] = torch.linalg.solve_triangular(
                    lower[own, own], lower[end:, own], upper=False, left=False
                ).T
                pulls.append(pull[: own.start, own])  # A view, which the next steps fill.
                end = own.start
            self._feedback[share, fewest] = pulls[::-1]
        return self._feedback[share, fewest]

    def correction(self, shortfall: torch.Tensor) -> torch.Tensor:
        """((XᵀX + λI)⁻¹ XᵀD)ᵀ, given XᵀD: the change of W whose outputs come nearest to D."""
        order, lower = self.factor()
        change = torch.linalg.solve_triangular(lower, shortfall[order], upper=False)
        change = torch.linalg.solve_triangular(lower.T, change, upper=True)
        return torch.as_tensor(change[order.argsort()].T)

    def _cholesky(self, matrix: torch.Tensor) -> torch.Tensor:
        """Factor in place, by panels. LAPACK takes a second copy, and is slower on some CPUs."""
        for start in range(0, len(matrix), _PANEL):
            end = start + _PANEL
            panel, known = matrix[start:, start:end], matrix[start:end, :start].contiguous()
            for rows in range(start, len(matrix), 4 * _PANEL) if start else ():
                below = matrix[rows : rows + 4 * _PANEL]
                below[:, start:end] -= times_transposed(below[:, :start], known)
            corner, failed = _cholesky_on_one_thread(panel[:_PANEL])
            if failed:
                raise CalibError(f"damping={self.damping} is too small for these inputs. Raise it.")
            panel[_PANEL:] = torch.linalg.solve_triangular(
                corner.T, panel[_PANEL:], upper=True, left=False
            )
            panel[:_PANEL], matrix[start:end, end:] = corner, 0
        return matrix


def _cholesky_on_one_thread(matrix: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """LAPACK's last bits depend on the number of threads, and would change the codes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return tuple(torch.linalg.cholesky_ex(matrix))
    finally:
        torch.set_num_threads(threads)
