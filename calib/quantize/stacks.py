"""Finds the order of a network's blocks by running it once, and puts stand-ins in their place."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Any

import torch
import xxhash
from torch import Tensor

from calib.contracts.engine import answers
from calib.contracts.sample import Inputs
from calib.nn.engine import TorchEngine
from calib.nn.network import Network

Forward = Callable[..., Any]
"""A block takes its tokens first. It gives them back, alone or at the head of a tuple. A stand-in
that skips a block may give the tokens alone, so the block's caller must accept both forms."""


@dataclass(frozen=True)
class Stack:
    """A run of blocks, each of which takes the output of the one before it."""

    blocks: tuple[str, ...]
    in_a_loop: bool
    """Whether it runs again after its last block, as it does in the steps of a flow."""
    nbytes: int = 0
    """The size of one sample's activations and KV cache in this stack, which a `Stream` saves."""
    tokens: int = 0
    """How many of one sample's tokens go through each block, in all its calls."""


@torch.no_grad()
def find_stacks(network: Network, inputs: Inputs, only_embed: bool = False) -> list[Stack]:
    """The network's stacks, in the order in which they first run on this sample."""
    calls: list[str] = []
    input_bytes, cache_bytes, tokens = Counter[str](), Counter[str](), Counter[str]()
    follows: dict[str, bool] = defaultdict(lambda: True)
    last: Callable[[], Tensor | None] = lambda: None  # noqa: E731

    def trace(block: str, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal last
        parent = block.rpartition(".")[0]
        follows[block] &= x is last() and calls[-1].rpartition(".")[0] == parent
        calls.append(block)
        last = weakref.ref(tokens_of(output := forward(x, *args, **kwargs)))
        input_bytes[block] += x.nbytes
        tokens[block] += x.shape[:-1].numel()
        cache_bytes[block] = sum(t.nbytes for t in output[1:]) if type(output) is tuple else 0
        return output

    def stack(blocks: tuple[str, ...]) -> Stack:
        in_a_loop = calls.count(blocks[0]) > 1
        cached = 0 if in_a_loop else sum(cache_bytes[block] for block in blocks)
        return Stack(blocks, in_a_loop, input_bytes[blocks[0]] + cached, tokens[blocks[0]])

    engine = TorchEngine(network)
    with replacing(network, {block: partial(trace, block) for block in network.blocks}):
        if only_embed:
            engine.embed(engine.batched([inputs]))
        else:
            answers(engine, [inputs], ())
    order = list(dict.fromkeys(calls))
    starts = accumulate(not follows[block] for block in order)
    runs = groupby(zip(starts, order, strict=True), key=itemgetter(0))
    return [stack(tuple(block for _, block in run)) for _, run in runs]


def tokens_of(output: Any) -> Tensor:
    tokens: Tensor = output[0] if isinstance(output, tuple) else output
    return tokens


@contextmanager
def replacing(network: Network, stand_ins: Mapping[str, Forward]) -> Iterator[None]:
    """Call these in place of the blocks. Each gets the block's own `forward` first."""
    own = {name: network.get_submodule(name).forward for name in stand_ins}
    try:
        for name, stand_in in stand_ins.items():
            network.get_submodule(name).forward = partial(stand_in, own[name])
        yield
    finally:
        for name, forward in own.items():
            network.get_submodule(name).forward = forward


def remembering(stacks: Sequence[Stack], known: dict[str, Tensor]) -> dict[str, Forward]:
    """Stand-ins that run each stack only once for the same inputs, and keep its output in `known`.
    Networks that have the same weights in these stacks may share that dictionary."""
    key = ""

    def call(stack: Stack, block: str, forward: Forward, x: Tensor, *args: Any, **kw: Any) -> Any:
        nonlocal key
        if block == stack.blocks[0]:
            digest = xxhash.xxh3_128(block.encode())
            for value in filter(torch.is_tensor, (x, *args, *kw.values())):
                digest.update(value.flatten().contiguous().view(torch.uint8).cpu().numpy().data)
            key = digest.hexdigest()
        is_last = block == stack.blocks[-1]
        if key in known:
            return known[key] if is_last else x
        output = forward(x, *args, **kw)
        return known.setdefault(key, output) if is_last else output

    return {block: partial(call, stack, block) for stack in stacks for block in stack.blocks}
