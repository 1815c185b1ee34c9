"""Each weight stays near its own value, the more so the stronger its input is."""

from torch import Tensor

from calib.quantize.ggml.rounding import round_matrix
from calib.quantize.method import Method, Statistics


class Imatrix(Method):
    needs = ("energy",)
    takes_any_type = True

    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        return round_matrix(weight, type, importance=statistics.energy)
