"""What rounding a tensor will add to the action's squared error, told without rounding it."""

import torch
from torch import Tensor

from calib.policy.weights import read_tensor
from calib.quantize.ggml import ROW_DAMPING, WIDEST, InputStatistics, gram_matrix, row_sizes
from calib.quantize.policy.recipe import Choices
from calib.quantize.policy.sensitivity import Sensitivity, some_columns

_TABLE_ROWS = 4096


def unit_costs(
    choices: Choices, sensitivity: Sensitivity, method: str, damping: float
) -> dict[str, float]:
    """For errors as large as the weights. A type's relative squared error multiplies it."""
    costs = {}
    for name in (*choices.matrices, choices.table):
        effects, energies = sensitivity.row_effects(name), sensitivity.row_energies(name)
        cost = float(torch.cat(effects).double() @ torch.cat(energies).double())
        weight = read_tensor(choices.tensors.stored(name))
        if name == choices.table:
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
    """Of the error on the last quarter of the samples, once it is compensated on the others.

    Rounding adds noise, and compensation passes it through the inverse of the Cholesky factor.
    """
    known, new = samples.tensor_split([3 * len(samples) // 4])
    if not (known.any() and new.any()):
        return 1.0
    order, lower = InputStatistics(gram_matrix(known), damping).factor()
    met = torch.linalg.solve_triangular(lower, new[:, order].T, upper=False)
    return min(1.0, float((met * lower.diagonal()[:, None]).square().sum() / new.square().sum()))
