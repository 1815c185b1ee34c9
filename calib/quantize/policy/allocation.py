"""Chooses a type for each tensor, so that a budget is met at the least cost in the action."""

import heapq
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.nn.blocks import TYPES
from calib.policy.weights import read_tensor
from calib.quantize.ggml.algebra import gram_matrix, solve
from calib.quantize.ggml.gptq import ROW_DAMPING, row_sizes
from calib.quantize.ggml.hessian import WIDEST, InputStatistics
from calib.quantize.method import Statistic
from calib.quantize.policy.recipe import Matrices, Recipe
from calib.quantize.policy.sensitivity import Sensitivity, some_columns

# The types to choose from, and each one's relative squared error |Q - W|² / |W|². The figures are
# those of GPTQ, under which the coarsest types lose more than their step sizes imply.
ERRORS: Mapping[str | None, float] = {
    "N1": 1.4, "N2": 0.165, "Q2_K": 0.107, "N3": 0.033, "Q3_K": 0.0245, "IQ4_XS": 0.0057,
    "IQ4_NL": 0.0055, "Q4_K": 0.0056, "Q4_0": 0.0067, "Q5_K": 0.0013, "Q5_0": 0.0017,
    "Q6_K": 0.00032, "Q8_0": 0.000026, "BF16": 0.000003, None: 0.0,
}  # fmt: skip
# The token table never gets N1, since it must also tell apart words that no frame contained.
_TABLE_TYPES = set(ERRORS) - {"N1", "BF16", None}
_TABLE_ROWS = 4096  # The token table's mean square is taken from about this many rows.


@dataclass(frozen=True)
class Budget:
    sizes: Mapping[str, Mapping[str | None, int]]
    """The bytes of each tensor that shares the budget, in each type that it can have."""
    nbytes: int
    fixed: Mapping[str, str]
    """The token table's type, unless it shares the budget."""

    @property
    def least(self) -> int:
        return sum(min(sizes.values()) for sizes in self.sizes.values())

    @property
    def spent(self) -> int:
        """About how many bytes a recipe for this budget will take."""
        return min(self.nbytes, sum(max(sizes.values()) for sizes in self.sizes.values()))


def budget_of_bits(matrices: Matrices, bits: float, table: str) -> Budget:
    weights = sum(map(matrices.weights, matrices.names))
    sizes = {name: _sizes_of(matrices, name) for name in matrices.names}
    fixed = {matrices.table: matrices.nearest_to("BF16", table).types[matrices.table]}
    budget = Budget(sizes, math.floor(bits * weights / 8), fixed)
    if budget.least > budget.nbytes:
        least = math.ceil(800 * budget.least / weights) / 100
        raise CalibError(
            f"bits={bits:g} cannot be met. The least is bits={least:g}{_why(matrices)}"
        )
    return budget


def budget_of_size(matrices: Matrices, size: int, table: str | None, besides: int) -> Budget:
    """`besides` is how many of the folder's bytes are not weights."""
    sizes, fixed = {name: _sizes_of(matrices, name) for name in matrices.names}, {}
    if table:
        fixed[matrices.table] = matrices.nearest_to("BF16", table).types[matrices.table]
    else:
        every = _sizes_of(matrices, matrices.table)
        sizes[matrices.table] = {kind: every[kind] for kind in every if kind in _TABLE_TYPES}
    rest = besides + sum(matrices.nbytes(n, fixed.get(n)) for n in matrices.read - sizes.keys())
    budget = Budget(sizes, size - rest, fixed)
    if budget.least > budget.nbytes:
        least = math.ceil((budget.least + rest) / 1e4) / 100
        raise CalibError(
            f"{size:,} bytes cannot be met. The smallest is size={least:g}MB{_why(matrices)}"
        )
    return budget


def allocate(matrices: Matrices, budget: Budget, unit_costs: Mapping[str, float]) -> Recipe:
    chosen = cheapest(budget.sizes, unit_costs, budget.nbytes) | dict(budget.fixed)
    costs = {name: unit_costs[name] * ERRORS.get(kind, 0) for name, kind in chosen.items()}
    types, total = {name: kind for name, kind in chosen.items() if kind}, sum(costs.values()) or 1
    kept = {
        name: f"kept: {matrices.refusal(name, TYPES['Q8_0'])}"
        for name, sizes in budget.sizes.items()
        if sizes.keys() == {None}
    }
    shares = {name: cost / total for name, cost in costs.items()}
    return Recipe(types, matrices.padding(types) | kept, shares)


def cheapest(
    sizes: Mapping[str, Mapping[str | None, int]], unit_costs: Mapping[str, float], nbytes: int
) -> dict[str, str | None]:
    """Start each tensor at its smallest type. Then, while any upgrade fits, take the one with the
    greatest unit cost × fall in relative error / extra bytes."""
    chosen = {name: min(own, key=lambda k: (own[k], ERRORS[k])) for name, own in sizes.items()}
    left = nbytes - sum(sizes[name][kind] for name, kind in chosen.items())
    steps: list[tuple[float, str, str | None]] = []

    def extra(name: str, kind: str | None) -> int:
        return sizes[name][kind] - sizes[name][chosen[name]]

    def offer(name: str) -> None:
        error = ERRORS[chosen[name]]
        gains = {
            kind: (error - ERRORS[kind]) / extra(name, kind)
            for kind in sizes[name]
            if ERRORS[kind] < error and 0 < extra(name, kind) <= left
        }
        if gains:
            best = max(gains, key=gains.__getitem__)
            heapq.heappush(steps, (-unit_costs[name] * gains[best], name, best))

    for name in sizes:
        offer(name)
    while steps:
        _, name, kind = heapq.heappop(steps)
        if extra(name, kind) <= left:
            left -= extra(name, kind)
            chosen[name] = kind
        offer(name)
    return chosen


def _sizes_of(matrices: Matrices, name: str) -> dict[str | None, int]:
    kept = matrices.nbytes(name, None)
    allowed = (kind for kind in ERRORS if kind and not matrices.refusal(name, TYPES[kind]))
    sizes: dict[str | None, int] = {kind: matrices.nbytes(name, kind) for kind in allowed}
    return {kind: size for kind, size in sizes.items() if size < kept} | {None: kept}


def _why(matrices: Matrices) -> str:
    is_limited = matrices.refusal(matrices.table, TYPES["N2"])
    return ", with the types that the target can run." if is_limited else "."


def unit_costs(
    matrices: Matrices, sensitivity: Sensitivity, needs: Collection[Statistic], damping: float
) -> dict[str, float]:
    """For each tensor, the action's squared error if it were given noise as large as its weights.

    That is Σ |g|² |x|² over the tokens, for input x and output gradient g, times the weights' mean
    square and the share that GPTQ leaves. A type's cost is this times its relative squared error.
    A method that `needs` the Hessian or the gradients is taken to do as well with them as GPTQ.
    """
    costs = {}
    for name in (*matrices.names, matrices.table):
        effects, energies = sensitivity.token_effects(name), sensitivity.token_energies(name)
        cost = float(torch.cat(effects).double() @ torch.cat(energies).double())
        weight = read_tensor(matrices.tensors.stored(name))
        if name == matrices.table:
            cost *= float(weight[:: 1 + len(weight) // _TABLE_ROWS].float().square().mean())
        elif cost:
            gradients = sensitivity.gradients(name)
            sized = gradients * row_sizes(weight.float())
            cost *= float(sized.square().sum() / gradients.square().sum())
            if "hessian" in needs and weight.shape[1] <= WIDEST:
                cost *= share_left(sensitivity.inputs(name), damping)
                cost *= share_left(some_columns(sized), ROW_DAMPING) if "gradients" in needs else 1
        costs[name] = cost
    return costs


def share_left(samples: Tensor, damping: float) -> float:
    """The share of rounding's output error that GPTQ leaves on inputs that it has not seen.

    The Hessian L Lᵀ comes from the first three quarters of the samples. For the last quarter X, the
    share is |diag(L) L⁻¹ Xᵀ|² / |X|².
    """
    known, new = samples.tensor_split([3 * len(samples) // 4])
    if not (known.any() and new.any()):
        return 1.0
    order, lower = InputStatistics(gram_matrix(known), damping).factor()
    met = solve(lower, new.T.contiguous()[order])
    return min(1.0, float((met * lower.diagonal()[:, None]).square().sum() / new.square().sum()))
