"""Each matrix's outputs stay what they were (GPTQ)."""

from torch import Tensor

from calib.quantize.ggml.rounding import round_matrix
from calib.quantize.method import Method, Statistics


class Compensated(Method):
    needs = ("hessian",)
    takes_any_type = True
    takes_stacks = True

    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        return round_matrix(weight, type, inputs=statistics.inputs)
