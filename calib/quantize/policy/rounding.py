"""Rounds a policy block by block, each fed by the rounded blocks before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.tensor_index import PARTS
from calib.files.arrays import StoredArray
from calib.nn.kernels import times_transposed
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.weights import read_tensor, release, streamed
from calib.quantize.ggml import WIDEST, InputStatistics, decode, gram_matrix, naming, round_matrix
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.frames import Frames
from calib.quantize.policy.recipe import Types, matrices
from calib.quantize.policy.sensitivity import Sensitivity
from calib.quantize.policy.stacks import Stack, find_stacks
from calib.quantize.policy.streams import Stream

_LEAST_WEIGHT = 0.1  # of a row, where the mean is 1: one projection tells its effect only roughly
_ROWS_TOGETHER = 2048


@dataclass
class Rounding:
    model: PolicyModel
    types: Types
    writer: CompactWriter
    device: str

    def round_table(self) -> None:
        """To the nearest. No data can speak for it: any instruction must still work."""
        name = self.model.tensors.table
        if name in self.types and name not in self.writer:
            self.writer.add({name: self._nearest(name)})

    def round_to_nearest(self) -> None:
        blocks = self._waiting(self.model.network("calibrate"))
        with progress("Rounding to the nearest", len(blocks), "block") as bar:
            for names in blocks.values():
                self.writer.add({name: self._nearest(name) for name in names})
                bar.update()

    @torch.no_grad()
    def round_on(
        self, frames: Frames, damping: float | None, sensitivity: Sensitivity | None, scratch: Path
    ) -> None:
        """`damping` compensates, and `sensitivity` also aims at the original's actions."""
        runtime = Runtime(self.device)
        network = streamed(self.model.network("calibrate"), runtime, self.writer.stored)
        rounded, original = Stream(network, frames, scratch / "rounded"), None
        if sensitivity:
            whole = streamed(self.model.network("calibrate"), runtime)
            original = Stream(whole, frames, scratch / "original")
        blocks = _Blocks(self.types, rounded, original, damping, sensitivity)
        waiting = self._waiting(network)
        total = len({b for name, b in matrices(network, PARTS).items() if name in self.types})
        with progress("Rounding", total, "block", total - len(waiting)) as bar:
            for stack in find_stacks((original or rounded).network, frames.inputs(0)):
                if not waiting:
                    break
                is_worth_saving = len(stack.blocks) > 1 and not stack.in_a_loop
                if waiting.keys().isdisjoint(stack.blocks) and not is_worth_saving:
                    continue
                self._enter(rounded, stack)
                if original:
                    original.enter(stack)
                for block in stack.blocks:
                    if names := waiting.pop(block, None):
                        self.writer.add(dict(blocks.round(block, names)))
                        bar.update()
                    elif original and waiting:
                        original.advance(block)
                    if waiting:
                        rounded.advance(block)
        for stream in filter(None, (rounded, original)):
            release(stream.network)

    def _enter(self, rounded: Stream, stack: Stack) -> None:
        """A loop feeds a stack its own outputs. Those are always the unrounded stack's, also if a
        killed run has rounded some of it."""
        if not stack.in_a_loop:
            rounded.enter(stack)
            return

        def stored(name: str) -> StoredArray:
            is_own = rounded.network.block_of(name) in stack.blocks
            return (self.model.tensors if is_own else self.writer).stored(name)

        before = streamed(self.model.network("calibrate"), Runtime(self.device), stored)
        rounded.enter(stack, before)
        release(before)

    def _waiting(self, network: Network) -> dict[str, list[str]]:
        blocks: dict[str, list[str]] = {}
        for name, block in matrices(network, PARTS).items():
            if name in self.types and name not in self.writer:
                blocks.setdefault(block, []).append(name)
        return blocks

    def _nearest(self, name: str) -> Tensor:
        weight = read_tensor(self.model.tensors.stored(name)).to(self.device)
        with naming(name):
            return round_matrix(weight, self.types[name])


@dataclass
class _Blocks:
    types: Types
    rounded: Stream
    original: Stream | None
    damping: float | None
    sensitivity: Sensitivity | None

    def round(self, block: str, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """In the order of use, so that each matrix also makes up for those before it.

        The original's stream passes the block on the way.
        """
        groups = self.rounded.sharing_an_input(block, names)
        if self.original:
            self.original.advance(block, keeping=[group[0] for group in groups])
        for group in groups:
            weights = [self.rounded.layer(name).weight for name in group]
            if self.damping and weights[0].shape[1] <= WIDEST:
                made = self._compensated(block, group, weights, self.damping)
            else:
                energy = sum(x.square().sum(0) for x, _ in self._inputs(block, group))
                made = (
                    round_matrix(weight, self.types[name], importance=torch.as_tensor(energy))
                    for name, weight in zip(group, weights, strict=True)
                )
            for name, weight in zip(group, weights, strict=True):
                with naming(name):
                    packed = next(made)
                weight.copy_(decode(packed, self.types[name], weight.shape[1]))
                yield name, packed

    def _compensated(
        self, block: str, group: Sequence[str], weights: Sequence[Tensor], damping: float
    ) -> Iterator[Tensor]:
        width = weights[0].shape[1]
        is_wide = width > 2 * sum(map(len, weights))  # Then its outputs are less to multiply.
        joined = torch.cat(list(weights)) if is_wide else None
        gram = weights[0].new_zeros(width, width)
        drift = gram.new_zeros(width, width if joined is None else len(joined))
        for x, missing in _joined(self._inputs(block, group)):
            gram_matrix(x, added_to=gram)
            if self.original:
                lost = missing if joined is None else times_transposed(missing, joined)
                drift += gram_matrix(x, lost)
        inputs, start = InputStatistics(gram, damping), 0
        for name, weight in zip(group, weights, strict=True):
            aimed, gradients = weight, None
            if self.sensitivity:
                own = slice(start, start := start + len(weight))
                shortfall = drift[:, own] if is_wide else times_transposed(drift, weight)
                aimed = weight + inputs.correction(shortfall)
                gradients = self.sensitivity.gradients(name)
            yield round_matrix(aimed, self.types[name], inputs=inputs, gradients=gradients)

    def _inputs(self, block: str, group: Sequence[str]) -> Iterator[tuple[Tensor, Tensor]]:
        """Each batch's rows and what they lack of the original's, weighted by their effect."""
        if not (self.original and self.sensitivity):
            yield from ((x, x[:0]) for x in self.rounded.inputs_of(block, group[0]))
            return
        effects = map(self.sensitivity.row_effects, group)
        lengths = [torch.stack(own).sum(0).sqrt() for own in zip(*effects, strict=True)]
        mean = float(torch.cat(lengths).mean()) or 1.0
        batches = self.rounded.inputs_of(block, group[0]), self.original.kept(group[0]), lengths
        for x, wanted, length in zip(*batches, strict=True):
            scales = (length / mean + _LEAST_WEIGHT).sqrt()[:, None].to(x.device)
            yield x * scales, (wanted - x).mul_(scales)


def _joined(batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, ...]]:
    """Adding few rows to a wide Gram matrix costs nearly as much as adding many."""
    waiting: list[tuple[Tensor, Tensor]] = []
    for pair in batches:
        if sum(len(x) for x, _ in waiting) >= _ROWS_TOGETHER:
            yield tuple(map(torch.cat, zip(*waiting, strict=True)))
            waiting = []
        waiting.append(pair)
    yield tuple(map(torch.cat, zip(*waiting, strict=True)))
