"""Rounds a policy block by block, each fed by the rounded blocks before it."""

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
from calib.nn.kernels import times_transposed
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.weights import Stored, read_tensor, release, streamed
from calib.quantize.ggml.gptq import WIDEST, InputStatistics, gram_matrix
from calib.quantize.ggml.rounding import naming, round_matrix
from calib.quantize.inputs import Frames
from calib.quantize.policy.compact import CompactWriter
from calib.quantize.policy.recipe import Matrices, by_block, matrix_blocks
from calib.quantize.policy.sensitivity import Sensitivity
from calib.quantize.streams import Stack, Stream

# Added to each token's weight, whose mean is 1, since one projection tells its effect only roughly.
_LEAST_WEIGHT = 0.1
_TOKENS_TOGETHER = 2048


def round_to_nearest(model: PolicyModel, writer: CompactWriter, device: str) -> None:
    blocks = _waiting(model.network("calibrate"), writer)
    with progress("Rounding to the nearest", len(blocks), "block") as bar:
        for names in blocks.values():
            add_nearest(names, writer, device)
            bar.update()


def add_nearest(names: Sequence[str], writer: CompactWriter, device: str) -> None:
    """Round these tensors without data, unless they have no type or are written already."""
    packed: dict[str, Tensor] = {}
    for name in (name for name in names if name in writer.types and name not in writer):
        weight, kind = read_tensor(writer.stored(name)).to(device), writer.types[name]
        form = InputForm.unchanged(weight.shape[1], kind) if kind in INTEGER_TYPES else None
        with naming(name):
            blocks = round_matrix(form.formed_weight(weight.float()) if form else weight, kind)
        packed |= _as_stored(name, blocks, form)
    if packed:
        writer.add(packed)


def _as_stored(name: str, packed: Tensor, form: InputForm | None) -> dict[str, Tensor]:
    # A file of tensors cannot hold one tensor under two names.
    return {name: packed} | ({name + INPUT_FORM: form.shift_and_factors.clone()} if form else {})


class Rounding:
    """Rounds by GPTQ, or by importance alone if `damping` is None. With a `sensitivity`, the
    original runs alongside, and each matrix aims at the original's actions.

    A matrix that has one of the `forms` is rounded in that form, on inputs in that form. The
    rounding of the inputs is left out, since no weight can make up for that noise.
    """

    def __init__(
        self,
        model: PolicyModel,
        writer: CompactWriter,
        frames: Frames,
        damping: float | None,
        sensitivity: Sensitivity | None,
        scratch: Path,
        device: str,
        forms: Mapping[str, InputForm],
    ) -> None:
        self._forms = forms
        self.model, self.writer, self.types = model, writer, writer.types
        self.damping, self.sensitivity, self._runtime = damping, sensitivity, Runtime(device)
        self.rounded = Stream(self._network(writer.stored), frames, scratch / "rounded")
        self.original = (
            Stream(self._network(), frames, scratch / "original") if sensitivity else None
        )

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
        return streamed(self.model.network("calibrate"), self._runtime, stored, rounds_inputs=False)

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
            form, layers = self._forms.get(group[0]), list(map(self.rounded.layer, group))
            weights = [form.formed_weight(one.weight) if form else one.weight for one in layers]
            if self.damping and weights[0].shape[1] <= WIDEST:
                made = self._gptq(block, group, weights, self.damping)
            else:
                energy = sum(x.square().sum(0) for x, _ in self._inputs(block, group))
                made = (
                    round_matrix(weight, self.types[name], importance=torch.as_tensor(energy))
                    for name, weight in zip(group, weights, strict=True)
                )
            for name, layer in zip(group, layers, strict=True):
                with naming(name):
                    packed = next(made)
                values = decode(packed, self.types[name], layer.in_features)
                layer.weight.copy_(form.plain_weight(values) if form else values)
                yield from _as_stored(name, packed, form).items()

    def _gptq(
        self, block: str, group: Sequence[str], weights: Sequence[Tensor], damping: float
    ) -> Iterator[Tensor]:
        """With rounded inputs X and the original's X₀, a matrix W is first moved by the least
        squares solution ΔW of X ΔWᵀ = (X₀ - X) Wᵀ. That takes XᵀX and the drift Xᵀ (X₀ - X)."""
        width = weights[0].shape[1]
        # With far more inputs than outputs, it is cheaper to multiply by Wᵀ before summing.
        is_wide = width > 2 * sum(map(len, weights))
        joined = torch.cat(list(weights)) if is_wide else None
        hessian = weights[0].new_zeros(width, width)
        drift = hessian.new_zeros(width, width if joined is None else len(joined))
        for x, missing in _joined(self._inputs(block, group)):
            gram_matrix(x, added_to=hessian)
            if self.original:
                lost = missing if joined is None else times_transposed(missing, joined)
                drift += gram_matrix(x, lost)
        inputs, start = InputStatistics(hessian, damping), 0
        for name, weight in zip(group, weights, strict=True):
            aimed, gradients = weight, None
            if self.sensitivity:
                own = slice(start, start := start + len(weight))
                shortfall = drift[:, own] if is_wide else times_transposed(drift, weight)
                aimed = weight + inputs.correction(shortfall)
                gradients = self.sensitivity.gradients(name)
            yield round_matrix(aimed, self.types[name], inputs=inputs, gradients=gradients)

    def _inputs(self, block: str, group: Sequence[str]) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, X and X₀ - X. In the Hessian, a token counts by its gradient's length."""
        formed = form.formed if (form := self._forms.get(group[0])) else torch.as_tensor
        if not (self.original and self.sensitivity):
            yield from ((formed(x), x[:0]) for x in self.rounded.inputs_of(block, group[0]))
            return
        effects = map(self.sensitivity.token_effects, group)
        lengths = [torch.stack(own).sum(0).sqrt() for own in zip(*effects, strict=True)]
        mean = float(torch.cat(lengths).mean()) or 1.0
        batches = self.rounded.inputs_of(block, group[0]), self.original.kept(group[0]), lengths
        for x, wanted, length in zip(*batches, strict=True):
            scales = (length / mean + _LEAST_WEIGHT).sqrt()[:, None].to(x.device)
            yield formed(x * scales), formed((wanted - x).mul_(scales))


def _joined(batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, ...]]:
    """Join small batches, since adding few tokens to a wide Hessian costs as much as many."""
    waiting: list[tuple[Tensor, Tensor]] = []
    for pair in batches:
        if sum(len(x) for x, _ in waiting) >= _TOKENS_TOGETHER:
            yield tuple(map(torch.cat, zip(*waiting, strict=True)))
            waiting = []
        waiting.append(pair)
    yield tuple(map(torch.cat, zip(*waiting, strict=True)))


def _waiting(network: Network, writer: CompactWriter) -> dict[str, list[str]]:
    """The matrices that are still to be rounded, by their block."""
    return by_block(matrix_blocks(network, PARTS), {n for n in writer.types if n not in writer})


def scratch_bytes(stacks: Sequence[Stack], matrices: Matrices, frames: Frames, streams: int) -> int:
    """About the most that the streams keep on disk. Each has the embeddings, and the activations
    and KV cache of every stack so far. The original's also keeps inputs of one block's matrices."""
    wanted, tensors = set(matrices.blocks.values()), matrices.tensors
    last = max((n for n, stack in enumerate(stacks) if wanted & set(stack.blocks)), default=-1)
    in_stacks = len(frames) * sum(stack.nbytes for stack in stacks[: last + 1])
    inner = [tensors.shape(name)[1] for name in matrices.names if tensors.part(name) == "language"]
    per_token = streams * matrices.model.width + (streams - 1) * max(inner, default=0)
    return streams * in_stacks + 4 * per_token * sum(frames.tokens)
