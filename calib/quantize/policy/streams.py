"""A set's activations between two blocks of a network, kept on disk.

A stack's inputs are found by running the network as far as that stack, with the stacks before it
giving their known results.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.model import Inputs
from calib.nn.network import Network
from calib.quantize.policy.frames import Frames
from calib.quantize.policy.stacks import Forward, Stack, replacing


class StopRunningError(Exception):
    """All that was wanted of a forward pass has been seen."""


class Stream:
    def __init__(self, network: Network, frames: Frames, folder: Path) -> None:
        self.network, self._frames, self._folder = network, frames, folder
        self._passed: list[Stack] = []
        folder.mkdir(parents=True)

    def enter(self, stack: Stack, through: Network | None = None) -> None:
        """Record what each block of the stack is called with, and the first one's rows.

        `through` is run for that in place of the stream's own network.
        """
        self._stack = stack
        for number, batch in enumerate(self._frames.batches()):
            calls = self._record(through or self.network, batch, number)
            self._save(self._rows_name, number, [x for x, *_ in calls[stack.blocks[0]]])
            arguments = {block: [call[1:] for call in own] for block, own in calls.items()}
            self._save(self._arguments_name, number, arguments)

    def calls(self, block: str, number: int) -> list[Callable[[], Tensor]]:
        """Each of a batch's calls of a block of the stack, ready to be made."""
        module = self.network.get_submodule(block)
        arguments = self._load(self._arguments_name, number, mapped=True)[block]
        pairs = zip(self._load(self._rows_name, number), arguments, strict=True)
        return [partial(module, x, *args, **kwargs) for x, (args, kwargs) in pairs]

    def layer(self, matrix: str) -> nn.Linear:
        layer = self.network.get_submodule(matrix.removesuffix(".weight"))
        assert isinstance(layer, nn.Linear)
        return layer

    def sharing_an_input(self, block: str, matrices: Sequence[str]) -> list[list[str]]:
        """A block's matrices in groups, in the order of their use."""
        with self._watching(matrices) as seen:
            self.calls(block, 0)[0]()
        groups: dict[int, list[str]] = {}
        for matrix, inputs in seen.items():
            groups.setdefault(id(inputs[0]), []).append(matrix)
        return list(groups.values())

    def inputs_of(self, block: str, matrix: str) -> Iterator[Tensor]:
        """The rows of each batch that go into a matrix. The block is run only that far."""
        for number in range(len(self._frames.spans)):
            with self._watching([matrix], then_stop=True) as seen:
                for call in self.calls(block, number):
                    with suppress(StopRunningError):
                        call()
            yield _as_rows(seen[matrix])

    def kept(self, matrix: str) -> Iterator[Tensor]:
        """The same for a matrix whose inputs were kept in the last advance."""
        name = f"kept{self._kept.index(matrix)}"
        return (self._load(name, number) for number in range(len(self._frames.spans)))

    def advance(self, block: str, keeping: Sequence[str] = ()) -> None:
        self._kept = keeping
        for number in range(len(self._frames.spans)):
            with self._watching(keeping) as seen:
                outputs = [call() for call in self.calls(block, number)]
            if not all(output.sum().isfinite() for output in outputs):
                raise CalibError(f"{block} gives NaN or infinity. Check the checkpoint's weights.")
            for position, matrix in enumerate(keeping):
                self._save(f"kept{position}", number, _as_rows(seen[matrix]))
            self._save(self._rows_name, number, outputs)
        leaves_keys = self.network.keeps_cache and block in self.network.parts["language"]
        if block == self._stack.blocks[-1] and not (self._stack.in_a_loop or leaves_keys):
            self._passed.append(self._stack)

    @property
    def _rows_name(self) -> str:
        return self._stack.blocks[-1]

    @property
    def _arguments_name(self) -> str:
        return f"{self._rows_name}.arguments"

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

    def _record(
        self, network: Network, batch: Sequence[Inputs], number: int
    ) -> dict[str, list[Any]]:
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

        last = network.get_submodule(stack.blocks[-1])
        with (
            replacing(network, stand_ins),
            last.register_forward_hook(stop_when_complete),
            suppress(StopRunningError),
        ):
            network.act(batch)
        return calls

    def _save(self, name: str, number: int, value: object) -> None:
        # Given a path, torch would hide that a disk is full.
        with (self._folder / f"{name}.{number}").open("wb") as file:
            torch.save(value, file)

    def _load(self, name: str, number: int, mapped: bool = False) -> Any:
        """Only a file that is written once may be mapped, since Windows cannot then replace it."""
        # This process wrote the pickle, into a folder that it made.
        return torch.load(self._folder / f"{name}.{number}", weights_only=False, mmap=mapped)


def _as_rows(inputs: Sequence[Tensor]) -> Tensor:
    rows = [x.reshape(-1, x.shape[-1]) for x in inputs]
    return torch.cat(rows) if len(rows) > 1 else rows[0]
