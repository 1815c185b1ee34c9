"""The final action stays what it was."""

from torch import Tensor

from calib.quantize.ggml.rounding import round_matrix
from calib.quantize.method import Method, Statistics


class Action(Method):
    needs = ("hessian", "shortfall", "gradients")
    weighs_tokens = True
    takes_any_type = True
    takes_stacks = True

    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        """With rounded inputs X and the original's X₀, the matrix W is first moved by the least
        squares solution ΔW of X ΔWᵀ = (X₀ - X) Wᵀ."""
        return round_matrix(
            statistics.correction.contiguous().add_(weight),
            type,
            inputs=statistics.inputs,
            gradients=statistics.gradients,
            sections=statistics.sections,
        )
