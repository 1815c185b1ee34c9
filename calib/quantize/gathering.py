"""Sums the statistics that a method needs, over the batches of some matrices' shared input."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.kernels import times_transposed
from calib.quantize.ggml.algebra import add_lower_gram, add_product, joined, mirror, product
from calib.quantize.ggml.hessian import InputStatistics
from calib.quantize.ggml.rounding import naming
from calib.quantize.method import Statistic, Statistics

Batches = Iterator[tuple[Tensor, Tensor]]
"""For each batch, the input X, and X₀ - X if the original's input X₀ is needed."""

_TOKENS_TOGETHER = 1024
_TOKENS_KEPT = 4096


def gather(
    needs: Collection[Statistic],
    stacks: Sequence[Mapping[str, Tensor]],
    batches: Batches,
    damping: float,
    gradients: Callable[[str], Tensor],
    roughly: bool = False,
) -> Iterator[tuple[Tensor, Statistics]]:
    """For each stack of named matrices, a copy of their rows as one matrix, and its statistics.

    `roughly` lets the products that can bear it be taken in bfloat16, as `algebra.py` explains.
    """
    matrices = [weight for stack in stacks for weight in stack.values()]
    width, zeros = matrices[0].shape[1], matrices[0].new_zeros
    # With far more inputs than outputs, it is cheaper to multiply by Wᵀ before summing.
    is_wide = width > 2 * sum(map(len, matrices))
    whole = joined(matrices) if is_wide and "shortfall" in needs else None
    shapes: dict[str, tuple[int, ...]] = {
        "energy": (width,),
        "hessian": (width, width),
        "shortfall": (width, width if whole is None else len(whole)),
    }
    sums = {statistic: zeros(shape) for statistic, shape in shapes.items() if statistic in needs}
    drawn = _Drawn(zeros(0, width))
    for x, missing in _in_large_batches(batches) if "hessian" in needs else batches:
        if "energy" in needs:
            sums["energy"] += x.square().sum(0)
        columns = x.T.contiguous() if sums.keys() - {"energy"} else x.T
        if "hessian" in needs:
            add_lower_gram(sums["hessian"], columns)
        if "shortfall" in needs:
            lost = missing if whole is None else product(missing, whole.T, roughly)
            add_product(sums["shortfall"], columns, lost)
        if "tokens" in needs:
            drawn.add(x)
    shared: dict[str, Any] = {**sums, **({"tokens": drawn.tokens} if "tokens" in needs else {})}
    if "hessian" in needs:
        with naming(" or ".join(name for stack in stacks for name in stack)):
            shared["hessian"] = InputStatistics(mirror(sums["hessian"]), damping, roughly)
    # For few inputs it is also cheaper to solve before multiplying by Wᵀ.
    solved = cache(lambda: shared["hessian"].correction(sums["shortfall"]))
    start = 0
    for stack in stacks:
        parts = list(stack.values())
        sections = list(map(len, parts))
        found, own = dict(shared), slice(start, start := start + sum(sections))
        if "shortfall" in needs and is_wide:
            found["shortfall"] = sums["shortfall"][:, own]
        elif "shortfall" in needs:
            found["shortfall"] = partial(_shortfall, parts, sums["shortfall"])
            if "hessian" in needs:
                found["correction"] = partial(_correction, parts, solved, roughly)
        if "gradients" in needs:
            found["gradients"] = _side_by_side(list(map(gradients, stack))).to(parts[0].device)
        yield torch.cat(parts), Statistics(" or ".join(stack), found, sections)


def _side_by_side(sketches: Sequence[Tensor]) -> Tensor:
    """A matrix whose outputs are not always read has fewer sums. Zeros leave GᵀG as it is."""
    most = max(map(len, sketches))
    return torch.cat([functional.pad(one, (0, 0, 0, most - len(one))) for one in sketches], 1)


def _shortfall(matrices: Sequence[Tensor], drift: Tensor) -> Tensor:
    return times_transposed(drift, joined(matrices))


def _correction(matrices: Sequence[Tensor], solved: Callable[[], Tensor], roughly: bool) -> Tensor:
    return product(joined(matrices), solved(), roughly)


class _Drawn:
    """A uniform sample of the tokens so far: those that drew the lowest random numbers."""

    def __init__(self, none: Tensor) -> None:
        self.tokens, self._lots = none, torch.zeros(0, device="cpu")
        self._random = torch.Generator("cpu").manual_seed(0)

    def add(self, x: Tensor) -> None:
        lots = torch.cat([self._lots, torch.rand(len(x), generator=self._random, device="cpu")])
        kept = lots.argsort(stable=True)[:_TOKENS_KEPT]
        self.tokens, self._lots = torch.cat([self.tokens, x])[kept], lots[kept]


def _in_large_batches(batches: Batches) -> Iterator[tuple[Tensor, ...]]:
    """Join small batches, since adding few tokens to a wide Hessian costs as much as many."""
    waiting: list[tuple[Tensor, Tensor]] = []
    for pair in batches:
        if sum(len(x) for x, _ in waiting) >= _TOKENS_TOGETHER:
            yield tuple(map(joined, zip(*waiting, strict=True)))
            waiting = []
        waiting.append(pair)
    yield tuple(map(joined, zip(*waiting, strict=True)))
