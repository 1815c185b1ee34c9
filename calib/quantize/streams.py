"""Walks a set through a network one block at a time, with the activations in between on disk.

Nothing here knows a model. A `Stream` finds a stack's inputs by running the network as far as that
stack. The stacks before it do not run again, but give the results that were saved when the stream
passed them.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.engine import Loop, run
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.nn.tensors import Tensors
from calib.quantize.inputs import Batches
from calib.quantize.shelf import Shelf
from calib.quantize.stacks import Forward, Stack, replacing, tokens_of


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
        self._kept, self._outputs = Shelf(folder / "kept"), Shelf(folder / "outputs")
        self._settled: list[str] = []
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
        layer = self.network.get_submodule(_path(matrix))
        assert isinstance(layer, nn.Linear)
        return layer

    def sharing_an_input(self, block: str, matrices: Sequence[str]) -> list[list[str]]:
        """A block's matrices, grouped by their input, in the order of use. Loads the block."""

        def zeros(width: int, _: Forward, x: Tensor) -> Tensor:  # Only the order is wanted.
            return x.new_zeros(*x.shape[:-1], width)

        skipped = {_path(name): partial(zeros, self.layer(name).out_features) for name in matrices}
        skipped.pop(block, None)  # A matrix that is a block by itself must run, to be loaded.
        with self._watching(matrices) as seen, replacing(self.network, skipped):
            self.calls(block, 0)[0]()
        groups: dict[int, list[str]] = {}
        for matrix, inputs in seen.items():
            groups.setdefault(id(inputs[0]), []).append(matrix)
        return list(groups.values())

    def settle(self, matrices: Iterable[str]) -> None:
        """Say that these matrices of the next block are final, as are all that it uses before them.
        Their outputs are then computed only once, but on a GPU, which is quicker than a disk."""
        self._settled += matrices if self.network.device == "cpu" else ()

    def inputs_of(self, block: str, matrix: str) -> Iterator[Tensor]:
        """The tokens of each batch that go into a matrix. The block is run only that far."""
        return (seen[matrix] for seen in self.through(block, [matrix], advance=False))

    def through(
        self, block: str, matrices: Sequence[str], *, advance: bool
    ) -> Iterator[dict[str, Tensor]]:
        """Run the block on each batch, and give the tokens that went into these matrices.

        With `advance`, its outputs become the next block's inputs. Without, it is run only as far
        as the last of the matrices.
        """
        for number in self._numbers:
            with self._watching(matrices, then_stop=not advance) as seen:
                outputs = self._run(block, number, will_run_again=not advance)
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
        if advance:
            self._settled.clear()
            self._outputs.clear()
        if advance and block == self._stack.blocks[-1] and not self._stack.in_a_loop:
            self._passed.append(self._stack)

    def advance(self, block: str, keeping: Sequence[str] = ()) -> None:
        """Pass a block. The inputs of the matrices in `keeping` are saved, for `kept`."""
        self._kept.clear()
        for number, seen in enumerate(self.through(block, keeping, advance=True)):
            for matrix in keeping:
                self._kept.put((matrix, number), seen[matrix])

    def kept(self, matrix: str) -> Iterator[Tensor]:
        """The tokens of each batch that went into a matrix in the last `advance`."""
        return (self._kept.get((matrix, number)) for number in self._numbers)

    def forward(self, engine: TorchEngine, loop: Loop, inputs: Tensors) -> None:
        """Run the network from the embeddings on."""
        run(engine, loop, inputs)

    @property
    def _tokens_name(self) -> str:
        return self._stack.blocks[-1]

    def _run(self, block: str, number: int, will_run_again: bool) -> list[Any]:
        """The output of each of a batch's calls that no hook stops."""
        outputs, used = [], set[tuple[str, int, int]]()

        def recall(key: tuple[str, int, int], forward: Forward, x: Tensor) -> Any:
            if key in used:  # A second use may come after a matrix that is not settled.
                return forward(x)
            used.add(key)
            if key in self._outputs:
                return self._outputs.get(key)
            output = forward(x)
            if will_run_again:
                self._outputs.put(key, output)
            return output

        for turn, call in enumerate(self.calls(block, number)):
            known = {_path(name): partial(recall, (name, number, turn)) for name in self._settled}
            with replacing(self.network, known), suppress(StopRunningError):
                outputs.append(call())
        return outputs

    @contextmanager
    def _watching(
        self, matrices: Sequence[str], then_stop: bool = False
    ) -> Iterator[dict[str, list[Tensor]]]:
        seen: dict[str, list[Tensor]] = {}

        def note(matrix: str, module: object, arguments: tuple[Tensor]) -> None:
            seen.setdefault(matrix, []).append(arguments[0])
            if then_stop and matrix == matrices[-1]:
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


def _path(matrix: str) -> str:
    return matrix.removesuffix(".weight")


def _as_tokens(inputs: Sequence[Tensor]) -> Tensor:
    tokens = [x.reshape(-1, x.shape[-1]) for x in inputs]
    return torch.cat(tokens) if len(tokens) > 1 else tokens[0]
