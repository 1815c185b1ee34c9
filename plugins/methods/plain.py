"""Each weight stays near its own value. It needs no data."""

from torch import Tensor

from calib.quantize.ggml.rounding import round_matrix
from calib.quantize.method import Method, Statistics


class Plain(Method):
    takes_any_type = True

    def round(self, weight: Tensor, type: str, statistics: Statistics) -> Tensor:
        return round_matrix(weight, type)
