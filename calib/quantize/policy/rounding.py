"""Rounds a policy block by block, each fed by the rounded blocks before it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor, nn

from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.tensor_index import PARTS
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.weights import read_tensor, streamed
from calib.quantize.ggml import InputStatistics, decode, gram_matrix, round_matrix
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.frames import Frames
from calib.quantize.policy.recipe import matrices
from calib.quantize.policy.streams import StopRunningError, Stream, find_stacks

Method = Literal["action", "compensated", "imatrix", "plain"]
_WIDEST = 20_000  # inputs. A wider matrix's statistics would take more memory than a block.
_TABLE_ROWS_TOGETHER = 4096
_POWER, _FLOOR, _AIM, _RESIDUAL = 0.5, 0.1, 1.0, False


@dataclass
class Rounding:
    model: PolicyModel
    types: Mapping[str, str]
    writer: CompactWriter
    device: str
    method: Method = "plain"
    damping: float = 0.02

    def round_table(self) -> None:
        """No data can speak for it: any instruction must still work."""
        name = self.model.tensors.table
        if name not in self.writer:
            stored, kind = self.model.tensors.stored(name), self.types[name]
            even = None if self.method == "plain" else torch.ones(stored.shape[1])
            pieces = read_tensor(stored).split(_TABLE_ROWS_TOGETHER)
            self.writer.add(
                {name: torch.cat([round_matrix(p, kind, importance=even) for p in pieces])}
            )

    def round_to_nearest(self) -> None:
        blocks = self._waiting(self.model.network("calibrate"))
        with progress("Rounding", len(blocks), "block") as bar:
            for names in blocks.values():
                self.writer.add({n: round_matrix(self._weight(n), self.types[n]) for n in names})
                bar.update()

    @torch.no_grad()
    def round_on(self, frames: Frames, effects: Mapping[str, Tensor], scratch: Path) -> None:
        runtime, self._frames, self._effects = Runtime(self.device), frames, effects
        network = streamed(self.model.network("calibrate"), runtime, self.writer.stored)
        streams = [Stream(network, frames, scratch / "rounded")]
        if self.method == "action":
            original = streamed(self.model.network("calibrate"), runtime)
            streams.append(Stream(original, frames, scratch / "original"))
        waiting = self._waiting(network)
        total = len(
            {block for name, block in matrices(network, PARTS).items() if name in self.types}
        )
        with progress("Rounding", total, "block", total - len(waiting)) as bar:
            for stack in find_stacks(streams[-1].network, frames.inputs(0)):
                if not waiting:
                    break
                if stack.in_a_loop and waiting.keys().isdisjoint(stack.blocks):
                    continue
                for stream in streams:
                    stream.enter(stack)
                for block in stack.blocks:
                    if names := waiting.pop(block, None):
                        self.writer.add(dict(self._round_block(block, names, streams)))
                        bar.update()
                    for stream in streams if waiting else ():
                        stream.advance(block)

    def _waiting(self, network: Network) -> dict[str, list[str]]:
        blocks: dict[str, list[str]] = {}
        for name, block in matrices(network, PARTS).items():
            if name in self.types and name not in self.writer:
                blocks.setdefault(block, []).append(name)
        return blocks

    def _round_block(
        self, block: str, names: Sequence[str], streams: Sequence[Stream]
    ) -> Iterator[tuple[str, Tensor]]:
        """In the order of use, so that each matrix also makes up for those before it."""
        network = streams[0].network
        groups = _sharing_an_input(network, names, streams[0].calls(block, 0)[0])
        for group in groups:
            weights = [_layer(network, name).weight for name in group]
            self._whole = (
                _RESIDUAL
                and group is groups[-1]
                and _adds_to_output(network, group[0], streams[0].calls(block, 0)[0])
            )
            gram, drifts = self._statistics(block, group, streams)
            inputs = InputStatistics(gram, self.damping) if gram.ndim == 2 else None
            for name, weight in zip(group, weights, strict=True):
                kind = self.types[name]
                if inputs is None:
                    packed = round_matrix(weight, kind, importance=gram)
                else:
                    aimed = (
                        weight + _AIM * inputs.correction(drifts.pop(name)) if drifts else weight
                    )
                    packed = round_matrix(aimed, kind, inputs=inputs)
                weight.copy_(decode(packed, kind, weight.shape[1]))
                yield name, packed

    def _statistics(
        self, block: str, group: Sequence[str], streams: Sequence[Stream]
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """XᵀX, or its diagonal; and for each matrix XᵀD, where D is what its outputs fall short
        of the original's. Rows are weighted by their effect on the action, if that is known."""
        width = _layer(streams[0].network, group[0]).in_features
        is_diagonal = self.method == "imatrix" or width > _WIDEST
        gram = torch.zeros([width] if is_diagonal else [width, width], device=self.device)
        drifts: dict[str, Tensor] = {}
        for number, scales in enumerate(self._row_scales(group)):
            x, outputs = _seen(streams[0], block, group, number, self._whole)
            x = x if scales is None else x * scales
            gram += x.square().sum(0) if is_diagonal else gram_matrix(x)
            if len(streams) > 1 and not is_diagonal:
                _, wanted = _seen(streams[1], block, group, number, self._whole)
                for name in group:
                    drift = gram_matrix(x, (wanted[name] - outputs[name]) * scales)
                    drifts[name] = drifts[name].add_(drift) if name in drifts else drift
        return gram, drifts

    def _row_scales(self, group: Sequence[str]) -> Sequence[Tensor | None]:
        numbers = range(len(self._frames.spans))
        if not self._effects:
            return [None] * len(numbers)
        effects = [
            torch.stack([self._effects[f"{n}/{name}"] for name in group]).sum(0) for n in numbers
        ]
        softened = [effect**_POWER for effect in effects]
        mean = float(torch.cat(softened).mean()) or 1.0
        return [(rows / mean + _FLOOR).sqrt()[:, None].to(self.device) for rows in softened]

    def _weight(self, name: str) -> Tensor:
        return read_tensor(self.model.tensors.stored(name)).to(self.device)


def _layer(network: Network, name: str) -> nn.Linear:
    layer = network.get_submodule(name.removesuffix(".weight"))
    assert isinstance(layer, nn.Linear)
    return layer


def _adds_to_output(network: Network, name: str, call: Callable[[], Tensor]) -> bool:
    before = call()
    with _layer(network, name).register_forward_hook(lambda _, __, output: output + 1):
        return bool(((call() - before - 1).abs() < 0.01).all())


def _sharing_an_input(
    network: Network, names: Sequence[str], call: Callable[[], Tensor]
) -> list[list[str]]:
    inputs: dict[str, Tensor] = {}

    def note(name: str, module: object, arguments: tuple[Tensor]) -> None:
        inputs[name] = arguments[0]

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(
                _layer(network, name).register_forward_pre_hook(partial(note, name))
            )
        call()
    groups: dict[int, list[str]] = {}
    for name, x in inputs.items():
        groups.setdefault(id(x), []).append(name)
    return list(groups.values())


def _seen(
    stream: Stream, block: str, group: Sequence[str], number: int, whole: bool
) -> tuple[Tensor, dict[str, Tensor]]:
    """The rows of a batch that go into a group's matrices, and those that come out of each."""
    inputs: list[Tensor] = []
    outputs: dict[str, list[Tensor]] = {name: [] for name in group}

    def note(name: str, module: object, arguments: tuple[Tensor], output: Tensor) -> None:
        if not whole:
            outputs[name].append(output.reshape(-1, output.shape[-1]))
        if name == group[-1]:
            inputs.append(arguments[0].reshape(-1, arguments[0].shape[-1]))
            if not whole:
                raise StopRunningError

    with ExitStack() as hooks:
        for name in group:
            hooks.enter_context(
                _layer(stream.network, name).register_forward_hook(partial(note, name))
            )
        for call in stream.calls(block, number):
            with suppress(StopRunningError):
                outputs[group[0]].append(call().flatten(0, -2))
    return torch.cat(inputs), {name: torch.cat(rows) for name, rows in outputs.items()}
