"""What rounding a tensor will add to the action's squared error, told without rounding it."""

import torch
from torch import Tensor

from calib.nn.kernels import times_transposed
from calib.policy.weights import read_tensor
from calib.quantize.ggml import row_sizes
from calib.quantize.policy.recipe import Choices
from calib.quantize.policy.sensitivity import Sensitivity

_SAMPLES = 512
_TABLE_ROWS = 4096
# Of the dampings tried, these told the held-out errors of real rounding best.
_INPUT_DAMPING, _GRADIENT_DAMPING = 0.01, 0.3


def unit_costs(choices: Choices, sensitivity: Sensitivity, method: str) -> dict[str, float]:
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
            if method in ("action", "compensated"):
                cost *= share_left(sensitivity.inputs(name), _INPUT_DAMPING)
            if method == "action":
                cost *= share_left(sized, _GRADIENT_DAMPING)
        costs[name] = cost
    return costs


def share_left(samples: Tensor, damping: float) -> float:
    """Of the error on other samples like these, once it is compensated on these.

    Compensation shapes errors like the inverse of the damped Gram matrix, times the geometric mean
    of its eigenvalues. Leaving each sample out in turn tells what a new one meets of that inverse.
    Both follow from the products of the samples with each other, however wide they are.
    """
    samples = samples[:: -(-len(samples) // _SAMPLES)]
    width, products = samples.shape[1], times_transposed(samples, samples).double()
    products /= damping * float(products.trace()) / width or 1.0
    lower = torch.linalg.cholesky(products + torch.eye(len(samples)))
    geometric_mean = damping * (2 * lower.diagonal().log().sum() / width).exp()
    met = (torch.cholesky_inverse(lower).diagonal().reciprocal() - 1).sum() / width
    return min(1.0, float(geometric_mean * met))
