"""Rounds a policy block by block, each fed by the rounded blocks before it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.tensor_index import PARTS
from calib.files.arrays import StoredArray
from calib.files.compact import INPUT_FORM
from calib.nn.blocks import INTEGER_TYPES, decode
from calib.nn.input_forms import InputForm
from calib.nn.kernels import use_rough_linears
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.weights import Stored, read_tensor, release, streamed
from calib.quantize.gathering import Batches, gather
from calib.quantize.ggml.rounding import may_be_rough, naming, round_matrix
from calib.quantize.inputs import Frames
from calib.quantize.method import Statistics
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.plan import PolicyPlan
from calib.quantize.policy.recipe import Matrices, by_block, matrix_blocks
from calib.quantize.policy.sensitivity import Sensitivity
from calib.quantize.rounder import Rounder
from calib.quantize.shelf import IN_MEMORY
from calib.quantize.stacks import Stack
from calib.quantize.streams import Stream

# Added to each token's weight, whose mean is 1, since one projection tells its effect only roughly.
_LEAST_WEIGHT = 0.1


def round_without_data(
    model: PolicyModel, writer: CompactWriter, device: str, rounder: Rounder | None = None
) -> None:
    """By a method that needs no statistics, or else to the nearest."""
    blocks = _waiting(model.network("calibrate"), writer)
    with progress("Rounding without data", len(blocks), "block") as bar:
        for names in blocks.values():
            add_nearest(names, writer, device, rounder)
            bar.update()


def add_nearest(
    names: Sequence[str], writer: CompactWriter, device: str, rounder: Rounder | None = None
) -> None:
    """Round these tensors without data, unless they have no type or are written already."""
    packed: dict[str, Tensor] = {}
    for name in (name for name in names if name in writer.types and name not in writer):
        weight, kind = read_tensor(writer.stored(name)).to(device), writer.types[name]
        form = InputForm.unchanged(weight.shape[1], kind) if kind in INTEGER_TYPES else None
        weight = form.formed_weight(weight.float()) if form else weight
        if rounder:
            blocks = rounder.round(weight, kind, Statistics(name, {}))
        else:
            with naming(name):
                blocks = round_matrix(weight, kind)
        packed |= _as_stored(name, blocks, form)
    if packed:
        writer.add(packed)


def _as_stored(name: str, packed: Tensor, form: InputForm | None) -> dict[str, Tensor]:
    # A file of tensors cannot hold one tensor under two names.
    return {name: packed} | ({name + INPUT_FORM: form.shift_and_factors.clone()} if form else {})


class Rounding:
    """Gives a method each matrix with its statistics. If it needs the `shortfall`, the original
    runs alongside.

    A matrix that has one of the `forms` is rounded in that form, on inputs in that form. The
    rounding of the inputs is left out, since no weight can make up for that noise.
    """

    def __init__(
        self,
        plan: PolicyPlan,
        writer: CompactWriter,
        sensitivity: Sensitivity | None,
        scratch: Path,
        forms: Mapping[str, InputForm],
    ) -> None:
        self.model, self.writer, self.types = plan.model, writer, writer.types
        self._rounder, self._damping = plan.rounder, plan.settings.damping
        self._sensitivity, self._forms = sensitivity, forms
        self._runtime, frames = Runtime(plan.runtime.device), plan.calibration
        self._rough = {
            name
            for name in self.types.keys() & plan.matrices.names
            if may_be_rough(self.types[name], plan.runtime, self._damping)
        }
        self.rounded = Stream(self._network(writer.stored), frames, scratch / "rounded")
        self.original: Stream | None = None
        if "shortfall" in plan.rounder.needs:
            self.original = Stream(self._network(), frames, scratch / "original")

    @torch.no_grad()
    def run(self, stacks: Sequence[Stack]) -> None:
        rounded, original = self.rounded, self.original
        waiting = _waiting(rounded.network, self.writer)
        total = len(by_block(matrix_blocks(rounded.network, PARTS), self.types))
        with progress("Rounding", total, "block", total - len(waiting)) as bar:
            for stack in stacks:
                if not waiting:
                    break
                is_worth_saving = len(stack.blocks) > 1 and not stack.in_a_loop
                if waiting.keys().isdisjoint(stack.blocks) and not is_worth_saving:
                    continue
                self._enter(stack)
                for block in stack.blocks:
                    if names := waiting.pop(block, None):
                        self.writer.add(dict(self._round(block, names)))
                        bar.update()
                    elif original and waiting:
                        original.advance(block)
                    if waiting:
                        rounded.advance(block)
        for stream in filter(None, (rounded, original)):
            release(stream.network)

    def _network(self, stored: Stored | None = None) -> Network:
        use_rough_linears(network := self.model.network("calibrate"), self._rough)
        return streamed(network, self._runtime, stored, rounds_inputs=False)

    def _enter(self, stack: Stack) -> None:
        """A loop feeds a stack its own outputs. They always come from the unrounded stack, so that
        a resumed run, which has rounded part of it, gives the same bytes."""

        def stored(name: str) -> StoredArray:
            is_own = self.rounded.network.block_of(name) in stack.blocks
            return (self.model.tensors if is_own else self.writer).stored(name)

        if stack.in_a_loop:
            self.rounded.enter(stack, before := self._network(stored))
            release(before)
        else:
            self.rounded.enter(stack)
        if self.original:
            self.original.enter(stack)

    def _round(self, block: str, names: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        """Round a block's matrices in the order of their use, so that each sees the errors of those
        before it. This also moves the original's stream past the block."""
        groups = [
            [name for name in sharing if self._forms.get(name) is form]
            for sharing in self.rounded.sharing_an_input(block, names)
            for form in dict.fromkeys(map(self._forms.get, sharing))
        ]
        if self.original:
            self.original.advance(block, keeping=[group[0] for group in groups])
        for group in groups:
            yield from self._round_group(block, group)
            self.rounded.settle(group)

    def _round_group(self, block: str, group: Sequence[str]) -> Iterator[tuple[str, Tensor]]:
        form, rounder = self._forms.get(group[0]), self._rounder
        width = self.rounded.layer(group[0]).in_features
        stacks: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name in group:
            weight: Tensor = self.rounded.layer(name).weight
            if name in self._rough:  # The layer holds it in bfloat16.
                weight = read_tensor(self.model.tensors.stored(name)).to(weight.device).float()
            alike = self.types[name] if rounder.method.takes_stacks else name
            stacks[alike][name] = form.formed_weight(weight) if form else weight
        needs, batches = rounder.needs_for(width), self._inputs(block, group)
        roughly = self._rough.issuperset(group)
        found = gather(needs, [*stacks.values()], batches, self._damping, self._gradients, roughly)
        for stack, (weight, statistics) in zip(stacks.values(), found, strict=True):
            kind = self.types[next(iter(stack))]
            together = rounder.round(weight, kind, statistics)
            for name, packed in zip(stack, together.split(statistics.sections), strict=True):
                values = decode(packed, kind, width)
                self.rounded.layer(name).weight.copy_(form.plain_weight(values) if form else values)
                yield from _as_stored(name, packed.clone(), form).items()

    def _gradients(self, name: str) -> Tensor:
        assert self._sensitivity
        return self._sensitivity.gradients(name)

    def _inputs(self, block: str, group: Sequence[str]) -> Batches:
        """For each batch, X and X₀ - X, in the form that the matrices take."""
        formed = form.formed if (form := self._forms.get(group[0])) else torch.as_tensor
        originals = self.original and self.original.kept(group[0])
        weights = self._token_scales(group) if self._rounder.weighs_tokens else None
        for x in self.rounded.inputs_of(block, group[0]):
            missing = next(originals) - x if originals else x[:0]
            if weights:
                scales = next(weights).to(x.device)
                x, missing = x * scales, missing.mul_(scales[: len(missing)])
            yield formed(x), formed(missing)

    def _token_scales(self, group: Sequence[str]) -> Iterator[Tensor]:
        """[tokens, 1] for each batch. In the Hessian, a token counts by its gradient's length."""
        assert self._sensitivity
        effects = map(self._sensitivity.token_effects, group)
        lengths = [torch.stack(own).sum(0).sqrt() for own in zip(*effects, strict=True)]
        mean = float(torch.cat(lengths).mean()) or 1.0
        return ((length / mean + _LEAST_WEIGHT).sqrt()[:, None] for length in lengths)


def _waiting(network: Network, writer: CompactWriter) -> dict[str, list[str]]:
    """The matrices that are still to be rounded, by their block."""
    return by_block(matrix_blocks(network, PARTS), {n for n in writer.types if n not in writer})


def scratch_bytes(stacks: Sequence[Stack], matrices: Matrices, frames: Frames, streams: int) -> int:
    """About the most that the streams keep on disk. Each has the embeddings, and the activations
    and KV cache of every stack so far. For one block, the rounded stream also keeps the outputs
    of its matrices, and the original's their inputs."""
    wanted, tensors = set(matrices.blocks.values()), matrices.tensors
    last = max((n for n, stack in enumerate(stacks) if wanted & set(stack.blocks)), default=-1)
    in_stacks = len(frames) * sum(stack.nbytes for stack in stacks[: last + 1])
    tokens = {block: len(frames) * stack.tokens for stack in stacks for block in stack.blocks}
    inputs, outputs = Counter[str](), Counter[str]()
    for name in matrices.names:
        block, (rows, columns) = matrices.blocks[name], tensors.shape(name)
        inputs[block] += 4 * columns * tokens.get(block, 0) * (streams - 1)
        outputs[block] += 4 * rows * tokens.get(block, 0)
    shelved = sum(max([IN_MEMORY, *own.values()]) - IN_MEMORY for own in (inputs, outputs))
    return streams * (in_stacks + 4 * matrices.model.width * sum(frames.tokens)) + shelved
