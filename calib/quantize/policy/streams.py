"""A set's activations between two blocks of a network, kept on disk.

Nothing here knows a model. A stack is found by running the network once, and its inputs by running
the network again as far as that stack, with the stacks before it giving their known results.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.contracts.model import Inputs
from calib.nn.network import Network
from calib.quantize.policy.frames import Frames

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Stack:
    """Blocks of which each takes the one before's output."""

    blocks: tuple[str, ...]
    in_a_loop: bool
    """Whether it runs again after its last block, as it does in the steps of a flow."""


class StopRunningError(Exception):
    """All that was wanted of a forward pass has been seen."""


def find_stacks(network: Network, inputs: Inputs) -> list[Stack]:
    """In the order in which they first run."""
    calls: list[str] = []
    follows: dict[str, bool] = defaultdict(lambda: True)
    last: Callable[[], Tensor | None] = lambda: None  # noqa: E731

    def trace(block: str, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal last
        parent = block.rpartition(".")[0]
        follows[block] &= x is last() and calls[-1].rpartition(".")[0] == parent
        calls.append(block)
        last = weakref.ref(output := forward(x, *args, **kwargs))
        return output

    with replacing(network, {block: partial(trace, block) for block in network.blocks}):
        network.act([inputs])
        once, order = list(calls), list(dict.fromkeys(calls))
        starts = accumulate(not follows[block] for block in order)
        runs = groupby(zip(starts, order, strict=True), key=itemgetter(0))
        stacks = [tuple(block for _, block in run) for _, run in runs]
        calls.clear()
        network.act([inputs, inputs])  # A block on its own may be called for each sample.
    return [Stack(s, (calls if len(s) == 1 else once).count(s[0]) > 1) for s in stacks]


class Stream:
    def __init__(self, network: Network, frames: Frames, folder: Path) -> None:
        self.network, self._frames, self._folder = network, frames, folder
        self._passed: list[Stack] = []
        folder.mkdir(parents=True)

    def enter(self, stack: Stack) -> None:
        """Record what each block of the stack is called with, and the first one's rows."""
        self._stack = stack
        for number, batch in enumerate(self._frames.batches()):
            calls = self._record(batch, number)
            self._save(self._rows_name, number, [x for x, *_ in calls[stack.blocks[0]]])
            self._save("arguments", number, {b: [c[1:] for c in own] for b, own in calls.items()})

    def calls(self, block: str, number: int) -> list[Callable[[], Tensor]]:
        """Each of a batch's calls of a block of the stack, ready to be made."""
        module = self.network.get_submodule(block)
        pairs = zip(
            self._load(self._rows_name, number), self._load("arguments", number)[block], strict=True
        )
        return [partial(module, x, *args, **kwargs) for x, (args, kwargs) in pairs]

    def advance(self, block: str) -> None:
        for number in range(len(self._frames.spans)):
            outputs = [call() for call in self.calls(block, number)]
            if not all(output.sum().isfinite() for output in outputs):
                raise CalibError(f"{block} gives NaN or infinity. Check the checkpoint's weights.")
            self._save(self._rows_name, number, outputs)
        leaves_keys = self.network.keeps_cache and block in self.network.parts["language"]
        if block == self._stack.blocks[-1] and not (self._stack.in_a_loop or leaves_keys):
            self._passed.append(self._stack)

    @property
    def _rows_name(self) -> str:
        return self._stack.blocks[-1]

    def _record(self, batch: Sequence[Inputs], number: int) -> dict[str, list[Any]]:
        stack = self._stack
        calls: dict[str, list[Any]] = {block: [] for block in stack.blocks}

        def note(block: str, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            calls[block].append((x if block == stack.blocks[0] else None, args, kwargs))
            if stack.in_a_loop:
                return forward(x, *args, **kwargs)
            return x

        stand_ins: dict[str, Forward] = {block: partial(note, block) for block in stack.blocks}
        for passed in self._passed:
            results = iter(self._load(passed.blocks[-1], number))
            stand_ins |= dict.fromkeys(passed.blocks, lambda _, x, *args, **kwargs: x)
            stand_ins[passed.blocks[-1]] = lambda *_, results=results, **kwargs: next(results)

        def stop_when_complete(*_: object) -> None:
            if not stack.in_a_loop and len(calls[stack.blocks[-1]]) == len(calls[stack.blocks[0]]):
                raise StopRunningError

        last = self.network.get_submodule(stack.blocks[-1])
        with (
            replacing(self.network, stand_ins),
            last.register_forward_hook(stop_when_complete),
            suppress(StopRunningError),
        ):
            self.network.act(batch)
        return calls

    def _save(self, name: str, number: int, value: object) -> None:
        draft = self._folder / "draft"  # The old file may still be mapped.
        with draft.open("wb") as file:  # torch's own writer hides that a disk is full.
            torch.save(value, file)
        draft.replace(self._folder / f"{name}.{number}")

    def _load(self, name: str, number: int) -> Any:
        # This process wrote the pickle, into a folder that it made.
        return torch.load(self._folder / f"{name}.{number}", weights_only=False, mmap=True)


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
