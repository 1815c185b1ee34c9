"""What rounding a tensor will add to the action's squared error, estimated without rounding it."""

import torch
from torch import Tensor

from calib.policy.weights import read_tensor
from calib.quantize.ggml import ROW_DAMPING, WIDEST, InputStatistics, gram_matrix, row_sizes
from calib.quantize.policy.recipe import Matrices
from calib.quantize.policy.sensitivity import Sensitivity, some_columns

_TABLE_ROWS = 4096  # The token table's mean square is taken from about this many rows.


def unit_costs(
    matrices: Matrices, sensitivity: Sensitivity, method: str, damping: float
) -> dict[str, float]:
    """For each tensor, the action's squared error if it were given noise as large as its weights.

    That is Σ |g|² |x|² over the tokens, for input x and output gradient g, times the weights' mean
    square and the share that GPTQ leaves. A type's cost is this times its relative squared error.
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
            if method in ("action", "compensated") and weight.shape[1] <= WIDEST:
                cost *= share_left(sensitivity.inputs(name), damping)
                cost *= share_left(some_columns(sized), ROW_DAMPING) if method == "action" else 1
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
    met = torch.linalg.solve_triangular(lower, new[:, order].T, upper=False)
    return min(1.0, float((met * lower.diagonal()[:, None]).square().sum() / new.square().sum()))
