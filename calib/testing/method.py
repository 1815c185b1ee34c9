"""The promises of a method."""

from functools import partial
from typing import TYPE_CHECKING, Any

from calib.testing.promises import PluginUnderTest, require

if TYPE_CHECKING:
    from torch import Tensor

    from calib.quantize.method import Method
    from calib.quantize.rounder import Rounder

# The width divides into no type's blocks, and the rows differ in number from the columns.
_ROWS, _WIDTH, _TOKENS = 24, 72, 256
_WORSE = 3  # Rounding at random has √2 times the error of rounding to the nearest.


def check_method(plugin: "type[Method] | str", **options: Any) -> None:
    """Rounds small made-up matrices to each type that has a `Grid`."""
    import torch

    from calib.nn.blocks import decode
    from calib.quantize.ggml.grid import GRID_TYPES
    from calib.quantize.ggml.rounding import round_matrix
    from calib.quantize.rounder import Rounder

    subject = PluginUnderTest("method", plugin, options)
    with subject.promises("it is a Method, whose `needs` are statistics"):
        rounder = Rounder(subject.plugin.__name__, subject.build(), "")
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0))
    weight, x = draw(_ROWS, _WIDTH) / 8, draw(_TOKENS, _WIDTH) + draw(_TOKENS, 1)
    rounded = partial(_rounded, rounder, draw(_TOKENS, _ROWS))

    def error(packed: "Tensor", type: str) -> float:
        return float((x @ (decode(packed, type, _WIDTH) - weight).T).norm())

    codes = {}
    for type in GRID_TYPES:
        with subject.promises(f"`round` gives the codes of a {type} matrix of any width"):
            codes[type] = rounded(weight, type, x)
        with subject.promises(f"the {type} codes stand for the matrix that was given"):
            ratio = error(codes[type], type) / error(round_matrix(weight, type), type)
            require(ratio < _WORSE, f"its outputs' error is {ratio:.1f} times that of plain")
    with subject.promises("the codes depend on nothing but the matrix and its statistics"):
        for type in GRID_TYPES[:2]:
            require(rounded(weight, type, x).equal(codes[type]), "a second call gave other codes")
    hollow, quiet = weight.clone(), x.clone()
    hollow[0], quiet[:, :40] = 0, 0
    for case, pair in {
        "a row of zeros, and channels that are zero in every frame": (hollow, quiet),
        "an input that is always zero": (weight, x * 0),
        "fewer tokens than channels": (weight, x[:3]),
    }.items():
        with subject.promises(f"`round` copes with {case}"):
            rounded(pair[0], "Q4_0", pair[1])


def _rounded(
    rounder: "Rounder", gradients: "Tensor", weight: "Tensor", type: str, x: "Tensor"
) -> "Tensor":
    from calib.quantize.gathering import gather

    batches, stacks = iter([(x, x * 0)]), [{"layer.weight": weight}]
    ((copy, statistics),) = gather(rounder.needs, stacks, batches, 0.02, lambda name: gradients)
    return rounder.round(copy, type, statistics)
