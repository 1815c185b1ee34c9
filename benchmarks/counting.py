"""Counts the operations of whichever calib is on the path, for `benchmarks.operations`."""

import json
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from calib.nn import packed
from calib.nn.blocks import TYPES
from calib.quantize.ggml import rounding

# Llama-2-7B's matrices, grouped by their input: its width, and the rows of each.
_LAYER = ((4096, (4096, 4096, 4096)), (4096, (4096,)), (4096, (11008, 11008)), (11008, (4096,)))
_SHAPES = Counter((rows, width) for width, group in _LAYER for rows in group)
_TOKENS, _SKETCHED = 600, 512

_empty = partial(torch.empty, device="meta")


class _Answers(TorchFunctionMode):
    """A meta tensor has no values, so questions about them get the answers of an ordinary run: all
    is finite, Cholesky's status is 0, and GPTQ moves the weights."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        answer = _ANSWERS.get(function)
        return answer(args[0]) if answer and args[0].is_meta else function(*args, **kwargs or {})


_ANSWERS: dict[Any, Callable[[Tensor], Any]] = {
    Tensor.__bool__: lambda tensor: tensor.dtype == torch.bool,
    Tensor.__float__: lambda tensor: 1.0,
    Tensor.tolist: lambda tensor: list(range(len(tensor))),
    Tensor.cpu: Tensor.clone,
}


class _Counting(TorchDispatchMode):
    """Views are left out, since they launch nothing. torch takes long to find a result's shape,
    so each is found only once."""

    def __init__(self) -> None:
        super().__init__()
        self.count, self._results = 0, {}

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function.is_view:
            return function(*args, **kwargs)
        self.count += 1
        if function._schema.is_mutable:
            return kwargs.get("out", args[0])
        key = function, _described(args), _described(tuple(kwargs.items()))
        if known := self._results.get(key):
            return torch.empty_strided(*known[:2], dtype=known[2], device="meta")
        result = function(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            self._results[key] = _described(result)
        return result


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return (
        tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)
    )


def _count(work: Callable[..., object], *args: Any, **kwargs: Any) -> int:
    with torch.no_grad(), _Answers(), _Counting() as counting:
        work(*args, **kwargs)
    return counting.count


def plainly(type: str) -> int:
    return sum(n * _count(rounding.round_matrix, _empty(s), type) for s, n in _SHAPES.items())


def by_gptq(type: str, between_rows: bool = False) -> int:
    """Each Hessian is given, and is factored once for the matrices that share it. Those are given
    as one stack, as `calib quantize` gives them, if this calib takes that."""
    takes_stacks = "sections" in signature(rounding.round_matrix).parameters

    def round_group(gram: Tensor, given: list[tuple[Tensor, dict[str, Any]]]) -> None:
        inputs = rounding.InputStatistics(gram)
        for weight, more in given:
            rounding.round_matrix(weight, type, inputs=inputs, **more if between_rows else {})

    total = 0
    for width, group in _LAYER:
        stacks = [(sum(group), {"sections": group})] if takes_stacks else [(n, {}) for n in group]
        given = [(_empty(n, width), {"gradients": _empty(_SKETCHED, n), **s}) for n, s in stacks]
        total += _count(round_group, _empty(width, width), given)
    return total


def acting(type: str) -> int:
    total = 0
    for (rows, width), number in _SHAPES.items():
        blocks = _empty(rows, TYPES[type].row_bytes(width), dtype=torch.uint8)
        form = {"form": packed.InputForm(_empty(2, width), False)} if type == "W8A8" else {}
        layer = packed.PackedLinear(blocks, type, width, **form)
        total += number * _count(layer, _empty(1, _TOKENS, width, dtype=torch.bfloat16))
    return total


_WORK: dict[str, Callable[[str], int]] = {
    "acting": acting,
    "rounding plainly": plainly,
    "GPTQ": by_gptq,
    "GPTQ between rows too": partial(by_gptq, between_rows=True),
}

if __name__ == "__main__":
    known = [type for type in sys.argv[1:] if type in TYPES]
    print(json.dumps({f"{t}, {name}": work(t) for t in known for name, work in _WORK.items()}))
