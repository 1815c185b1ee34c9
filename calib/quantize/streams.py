"""Walks a set through a network one block at a time, with the activations in between on disk.

Nothing here knows a model: `find_stacks` finds the order of the blocks by running the network once.
A `Stream` finds a stack's inputs by running the network as far as that stack. The stacks before it
do not run again, but give the results that were saved when the stream passed them.
"""

import shutil
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, groupby
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.engine import Loop, answers, run
from calib.contracts.sample import Inputs
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.nn.tensors import Tensors
from calib.quantize.inputs import Batches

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


@torch.no_grad()
def find_stacks(network: Network, inputs: Inputs) -> list[Stack]:
    """The network's stacks, in the order in which they first run on this sample."""
    calls: list[str] = []
    input_bytes, cache_bytes = Counter[str](), Counter[str]()
    follows: dict[str, bool] = defaultdict(lambda: True)
    last: Callable[[], Tensor | None] = lambda: None  # noqa: E731

    def trace(block: str, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
        nonlocal last
        parent = block.rpartition(".")[0]
        follows[block] &= x is last() and calls[-1].rpartition(".")[0] == parent
        calls.append(block)
        last = weakref.ref(tokens_of(output := forward(x, *args, **kwargs)))
        input_bytes[block] += x.nbytes
        cache_bytes[block] = sum(t.nbytes for t in output[1:]) if type(output) is tuple else 0
        return output

    def stack(blocks: tuple[str, ...]) -> Stack:
        in_a_loop = calls.count(blocks[0]) > 1
        cached = 0 if in_a_loop else sum(cache_bytes[block] for block in blocks)
        return Stack(blocks, in_a_loop, input_bytes[blocks[0]] + cached)

    with replacing(network, {block: partial(trace, block) for block in network.blocks}):
        answers(TorchEngine(network), [inputs], ())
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


class StopRunningError(Exception):
    """Ends a forward pass early, once it has shown all that was wanted of it."""


class Stream:
    def __init__(self, network: Network, batches: Batches, folder: Path) -> None:
        """`folder` is the stream's own, and whatever a killed run left there is deleted."""
        self.network, self._batches, self._folder = network, batches, folder
        self._numbers = range(len(batches.spans))
        self._passed: list[Stack] = []
        self._embedded: dict[int, Loop] = {}
        """The batches whose embeddings are final and saved, each with its loop."""
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)

    def enter(self, stack: Stack, through: Network | None = None) -> None:
        """Record what each block of the stack is called with, and the first one's tokens.

        `through` is run for that in place of the stream's own network.
        """
        self._stack = stack
        for number in self._numbers:
            calls = self._record(through or self.network, number)
            self._save(self._tokens_name, number, [x for x, *_ in calls[stack.blocks[0]]])
            arguments = {block: [call[1:] for call in own] for block, own in calls.items()}
            self._save(f"{self._tokens_name}.arguments", number, arguments)

    def calls(self, block: str, number: int) -> list[Callable[[], Any]]:
        """The calls that batch `number` makes to a block of the present stack, not yet run."""
        module = self.network.get_submodule(block)
        arguments = self._load(f"{self._tokens_name}.arguments", number, mapped=True)[block]
        pairs = zip(self._load(self._tokens_name, number), arguments, strict=True)
        return [partial(module, x, *args, **kwargs) for x, (args, kwargs) in pairs]

    def layer(self, matrix: str) -> nn.Linear:
        layer = self.network.get_submodule(matrix.removesuffix(".weight"))
        assert isinstance(layer, nn.Linear)
        return layer

    def sharing_an_input(self, block: str, matrices: Sequence[str]) -> list[list[str]]:
        """A block's matrices, grouped by their input, in the order of use. Loads the block."""
        with self._watching(matrices) as seen:
            self.calls(block, 0)[0]()
        groups: dict[int, list[str]] = {}
        for matrix, inputs in seen.items():
            groups.setdefault(id(inputs[0]), []).append(matrix)
        return list(groups.values())

    def inputs_of(self, block: str, matrix: str) -> Iterator[Tensor]:
        """The tokens of each batch that go into a matrix. The block is run only that far."""
        for number in self._numbers:
            with self._watching([matrix], then_stop=True) as seen:
                for call in self.calls(block, number):
                    with suppress(StopRunningError):
                        call()
            yield _as_tokens(seen[matrix])

    def through(
        self, block: str, matrices: Sequence[str], *, advance: bool
    ) -> Iterator[dict[str, Tensor]]:
        """Run the whole block on each batch, and give the tokens that went into these matrices.

        With `advance`, its outputs become the next block's inputs.
        """
        for number in self._numbers:
            with self._watching(matrices) as seen:
                outputs = [call() for call in self.calls(block, number)]
            if not all(tokens_of(output).sum().isfinite() for output in outputs):
                raise CalibError(
                    f"{block} gives NaN or infinity. Check the checkpoint's weights, and the set "
                    "with `calib verify`."
                )
            if advance:
                self._save(self._tokens_name, number, list(map(tokens_of, outputs)))
            if advance and not self._stack.in_a_loop:
                (output,) = outputs
                self._save(f"{block}.rest", number, output[1:] if type(output) is tuple else None)
            yield {matrix: _as_tokens(seen[matrix]) for matrix in matrices}
        if advance and block == self._stack.blocks[-1] and not self._stack.in_a_loop:
            self._passed.append(self._stack)

    def advance(self, block: str, keeping: Sequence[str] = ()) -> None:
        """Pass a block. The inputs of the matrices in `keeping` are saved, for `kept`."""
        self._kept = keeping
        for number, seen in enumerate(self.through(block, keeping, advance=True)):
            for position, matrix in enumerate(keeping):
                self._save(f"kept{position}", number, seen[matrix])

    def kept(self, matrix: str) -> Iterator[Tensor]:
        """The tokens of each batch that went into a matrix in the last `advance`."""
        return (self._load(f"kept{self._kept.index(matrix)}", number) for number in self._numbers)

    def forward(self, engine: TorchEngine, loop: Loop, inputs: Tensors) -> None:
        """Run the network from the embeddings on."""
        run(engine, loop, inputs)

    @property
    def _tokens_name(self) -> str:
        return self._stack.blocks[-1]

    @contextmanager
    def _watching(
        self, matrices: Sequence[str], then_stop: bool = False
    ) -> Iterator[dict[str, list[Tensor]]]:
        seen: dict[str, list[Tensor]] = {}

        def note(matrix: str, module: object, arguments: tuple[Tensor]) -> None:
            seen.setdefault(matrix, []).append(arguments[0])
            if then_stop:
                raise StopRunningError

        with ExitStack() as hooks:
            for name in matrices:
                hooks.enter_context(self.layer(name).register_forward_pre_hook(partial(note, name)))
            yield seen

    def _record(self, network: Network, number: int) -> dict[str, list[Any]]:
        stack, engine = self._stack, TorchEngine(network)
        calls: dict[str, list[Any]] = {block: [] for block in stack.blocks}

        def note(block: str, forward: Forward, x: Tensor, *args: Any, **kwargs: Any) -> Any:
            calls[block].append((x if block == stack.blocks[0] else None, args, kwargs))
            if stack.in_a_loop:
                return forward(x, *args, **kwargs)
            if block == stack.blocks[-1]:
                raise StopRunningError
            return x

        def recall(passed: Stack, block: str, _: Forward, x: Tensor, *args: Any, **kw: Any) -> Any:
            (x,) = self._load(block, number, mapped=True) if block == passed.blocks[-1] else [x]
            rest = self._load(f"{block}.rest", number, mapped=True)
            return x if rest is None else (x, *rest)

        stand_ins: dict[str, Forward] = {block: partial(note, block) for block in stack.blocks}
        for passed in self._passed:
            stand_ins |= {block: partial(recall, passed, block) for block in passed.blocks}
        with replacing(network, stand_ins), suppress(StopRunningError):
            self.forward(engine, *self._start(engine, number, calls))
        return calls

    def _start(
        self, engine: TorchEngine, number: int, calls: Mapping[str, list[Any]]
    ) -> tuple[Loop, Tensors]:
        """A batch's loop, and its tensors after `embed`. Once the present stack lies beyond
        `embed`, no further rounding can change those tensors, so they are saved."""
        if number in self._embedded:
            return self._embedded[number], self._load("embedded", number, mapped=True)
        batch = [self._batches.inputs(index) for index in self._batches.spans[number]]
        loop, inputs = engine.loop(batch[0].sample), engine.batched(batch)
        if "inputs_embeds" not in inputs:
            inputs = {name: inputs[name] for name in batch[0].sample} | engine.embed(inputs)
            if not any(calls.values()):
                self._save("embedded", number, inputs)
                self._embedded[number] = loop
        return loop, inputs

    def _save(self, name: str, number: int, value: object) -> None:
        # Given a path, torch would hide that a disk is full.
        with (self._folder / f"{name}.{number}").open("wb") as file:
            torch.save(value, file)

    def _load(self, name: str, number: int, mapped: bool = False) -> Any:
        """A file that will be written again may not be mapped, since Windows forbids that."""
        # This process wrote the pickle, into a folder that it made.
        return torch.load(self._folder / f"{name}.{number}", weights_only=False, mmap=mapped)


def _as_tokens(inputs: Sequence[Tensor]) -> Tensor:
    tokens = [x.reshape(-1, x.shape[-1]) for x in inputs]
    return torch.cat(tokens) if len(tokens) > 1 else tokens[0]
