"""Sums the statistics that a method needs, over the batches of some matrices' shared input."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from calib.nn.kernels import times_transposed
from calib.quantize.ggml.gptq import InputStatistics, gram_matrix
from calib.quantize.ggml.rounding import naming
from calib.quantize.method import Statistic, Statistics

Batches = Iterator[tuple[Tensor, Tensor]]
"""For each batch, the input X, and X₀ - X if the original's input X₀ is needed."""

_TOKENS_TOGETHER = 2048
_TOKENS_KEPT = 4096


def gather(
    needs: Collection[Statistic],
    weights: Mapping[str, Tensor],
    batches: Batches,
    damping: float,
    gradients: Callable[[str], Tensor],
) -> Iterator[Statistics]:
    """The statistics of each of the matrices, in their order."""
    names, matrices = list(weights), list(weights.values())
    width, zeros = matrices[0].shape[1], matrices[0].new_zeros
    # With far more inputs than outputs, it is cheaper to multiply by Wᵀ before summing.
    is_wide = width > 2 * sum(map(len, matrices))
    joined = torch.cat(matrices) if is_wide and "shortfall" in needs else None
    shapes: dict[Statistic, tuple[int, ...]] = {
        "energy": (width,),
        "hessian": (width, width),
        "shortfall": (width, width if joined is None else len(joined)),
    }
    sums = {statistic: zeros(shape) for statistic, shape in shapes.items() if statistic in needs}
    drawn = _Drawn(zeros(0, width))
    for x, missing in _joined(batches) if "hessian" in needs else batches:
        if "energy" in needs:
            sums["energy"] += x.square().sum(0)
        if "hessian" in needs:
            gram_matrix(x, added_to=sums["hessian"])
        if "shortfall" in needs:
            lost = missing if joined is None else times_transposed(missing, joined)
            sums["shortfall"] += gram_matrix(x, lost)
        if "tokens" in needs:
            drawn.add(x)
    shared: dict[Statistic, Any] = sums | ({"tokens": drawn.tokens} if "tokens" in needs else {})
    if "hessian" in needs:
        with naming(" or ".join(names)):
            shared["hessian"] = InputStatistics(sums["hessian"], damping)
    start = 0
    for name, weight in weights.items():
        found, own = dict(shared), slice(start, start := start + len(weight))
        if (drift := sums.get("shortfall")) is not None:
            found["shortfall"] = drift[:, own] if is_wide else times_transposed(drift, weight)
        if "gradients" in needs:
            found["gradients"] = gradients(name).to(weight.device)
        yield Statistics(name, found)


class _Drawn:
    """A uniform sample of the tokens so far: those that drew the lowest random numbers."""

    def __init__(self, none: Tensor) -> None:
        self.tokens, self._lots = none, torch.zeros(0, device="cpu")
        self._random = torch.Generator("cpu").manual_seed(0)

    def add(self, x: Tensor) -> None:
        lots = torch.cat([self._lots, torch.rand(len(x), generator=self._random, device="cpu")])
        kept = lots.argsort(stable=True)[:_TOKENS_KEPT]
        self.tokens, self._lots = torch.cat([self.tokens, x])[kept], lots[kept]


def _joined(batches: Batches) -> Iterator[tuple[Tensor, ...]]:
    """Join small batches, since adding few tokens to a wide Hessian costs as much as many."""
    waiting: list[tuple[Tensor, Tensor]] = []
    for pair in batches:
        if sum(len(x) for x, _ in waiting) >= _TOKENS_TOGETHER:
            yield tuple(map(torch.cat, zip(*waiting, strict=True)))
            waiting = []
        waiting.append(pair)
    yield tuple(map(torch.cat, zip(*waiting, strict=True)))
