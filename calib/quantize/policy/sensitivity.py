"""What each tensor's errors do to the action, by gradients through the whole policy.

The gradient is that of one random projection of each frame's answer, so its square is on average
the squared effect on the answer. A large policy's blocks are run again on the way back, so only
one block's weights are in memory. Of the tokens' vectors X, only a *sketch* S is kept: a few sums
of them with random signs, so that SᵀS is XᵀX on average.
"""

import zlib
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.engine import answers
from calib.contracts.sample import Inputs
from calib.files.arrays import index_safetensors
from calib.files.drafts import cache_entry
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.nn.tensors import to_torch
from calib.policy.model import PolicyModel
from calib.policy.weights import release, streamed
from calib.quantize.inputs import Frames
from calib.quantize.policy.holding import is_small
from calib.quantize.stacks import replacing

_SUMS, _MOST_SUMS_A_FRAME = 4096, 32
_COLUMNS = 1024
_KEPT_BYTES = 2**29
_ACTIVATIONS = 24  # About what a block's gradients need, as a multiple of its input.


class Sensitivity:
    """The gradients' statistics for one set, read from a file for each batch."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._batches = [index_safetensors(file) for file in files]

    def token_effects(self, name: str) -> list[Tensor]:
        """For each batch, |g|² of each token, where g is the gradient at the matrix's output."""
        return self._read("effects", name)

    def answer_energy(self) -> float:
        """The sum of the answers' squares. A cost divided by it is a relative squared error."""
        return float(torch.stack(self._read("energy", "answer")).sum())

    def token_energies(self, name: str) -> list[Tensor]:
        """For each batch, |x|² of each token's input. For the token table x is one-hot, so 1."""
        return self._read("energies", name)

    def gradients(self, name: str) -> Tensor:
        """A sketch of the gradients at the matrix's output, as [sums, outputs]."""
        return torch.cat(self._read("gradients", name))

    def inputs(self, name: str) -> Tensor:
        """A sketch of the matrix's inputs, as [sums, some of the input columns]."""
        return torch.cat(self._read("inputs", name))

    def _read(self, what: str, name: str) -> list[Tensor]:
        return [to_torch(batch[f"{what}/{name}"].read()).float() for batch in self._batches]


def measure_sensitivity(
    model: PolicyModel,
    frames: Frames,
    names: Collection[str],
    runtime: Runtime,
    seed: int,
    folder: Path,
) -> Sensitivity:
    """Measure these matrices and the token table, unless the cache has them intact in `folder`."""
    files = [folder / f"{number}.safetensors" for number in range(len(frames.spans))]
    with cache_entry(folder) as draft:
        if waiting := range(draft.done, len(files)):
            network = model.network("calibrate")
            streamed(network, runtime, keep=(is_held := is_small(network, runtime)))
            total = sum(len(frames.spans[number]) for number in waiting)
            with progress("Effects on the action", total, "frame") as bar:
                for number in waiting:
                    batch = [frames.inputs(index) for index in frames.spans[number]]
                    keeping = _Keeping(_KEPT_BYTES if is_held else 0)
                    with replacing(network, dict.fromkeys(network.blocks, keeping.run)):
                        found = _measure(network, batch, names, len(frames), [seed, number])
                    save_file(found, files[number])
                    draft.commit(number + 1, [files[number]])
                    bar.update(len(batch))
            release(network)
    return Sensitivity(files)


def sensitivity_bytes(shapes: Iterable[tuple[int, ...]], frames: Frames) -> int:
    """About what the sketches of matrices of these shapes take on disk, in bfloat16."""
    widths = sum(outputs + min(inputs, _COLUMNS) for outputs, inputs in shapes)
    return 2 * widths * sum(min(tokens, _sums_a_frame(len(frames))) for tokens in frames.tokens)


def _sums_a_frame(frames: int) -> int:
    return min(_MOST_SUMS_A_FRAME, max(1, _SUMS // frames))


@dataclass
class _Keeping:
    """The first blocks keep their activations for the way back. The others are run again."""

    room: int

    def run(self, forward: Callable[..., Tensor], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        # No weight takes a gradient, so the graph starts at the first block's input.
        x = x if x.requires_grad else x.detach().requires_grad_()
        if (nbytes := _ACTIVATIONS * x.nbytes) <= self.room:
            self.room -= nbytes
            return forward(x, *args, **kwargs)
        again = partial(forward, **kwargs)
        return checkpoint(again, x, *args, use_reentrant=False, preserve_rng_state=False)


@dataclass
class _Sketch:
    size: int
    random: np.random.Generator
    sums: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    count: int = 0

    def add(self, tokens: Tensor, factors: Tensor) -> None:
        signs = factors.new_tensor(self.random.choice([-1, 1], len(tokens)))
        signed, before = (
            tokens * (signs * factors).to(tokens.dtype)[:, None],
            self.count % self.size,
        )
        if before or len(tokens) % self.size:
            signed = functional.pad(signed, (0, 0, before, -(before + len(tokens)) % self.size))
        sums = signed.reshape(-1, self.size, tokens.shape[1]).sum(0)
        self.sums = (sums + self.sums if self.count else sums).bfloat16()
        self.count += len(tokens)


class _Watcher:
    """Sees each call of a layer on the way back, with its input and its gradient."""

    def __init__(self, sums: int, random: np.random.Generator) -> None:
        self._gradients, self._inputs = _Sketch(sums, random), _Sketch(sums, random)
        self._calls: list[Tensor] = []
        self.is_running_again = False

    def see(self, module: object, arguments: tuple[Tensor], output: Tensor) -> Tensor:
        squares = torch.zeros(2, output.shape[:-1].numel())
        self._calls += [] if self.is_running_again else [squares]
        note = partial(self._note, squares)
        x = arguments[0].detach()
        return torch.as_tensor(_Watched.apply(output.requires_grad_(), x, note))  # type: ignore[no-untyped-call]

    def found(self) -> dict[str, Tensor]:
        effects, energies = torch.cat([torch.zeros(2, 0), *self._calls], dim=1)
        sketches = {"gradients": self._gradients, "inputs": self._inputs}
        sums = {what: one.sums[: one.count].cpu() for what, one in sketches.items()}
        return sums | {"effects": effects.clone(), "energies": energies.clone()}

    def _note(self, squares: Tensor, x: Tensor, gradient: Tensor) -> None:
        if not gradient.numel():
            return
        gradient = gradient.reshape(-1, gradient.shape[-1])
        x = x.reshape(len(gradient), -1) if x.is_floating_point() else gradient[:, :1] ** 0
        lengths = torch.stack([torch.linalg.vector_norm(t, dim=1).float() for t in (gradient, x)])
        squares.copy_(lengths.square())
        # A token counts by |g| and not by |g|², or a few tokens would outweigh all the others.
        root = lengths[0].clamp(min=1e-15).sqrt()
        self._gradients.add(gradient, 1 / root)
        self._inputs.add(some_columns(x), root)


class _Watched(torch.autograd.Function):
    """An identity that reports its layer's input and gradient on the way back. The saved input is
    dropped with the rest of the block's activations, and computed again."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, x: Tensor, note: Callable[..., None]) -> Tensor:
        ctx.save_for_backward(x)
        ctx.note = note
        return output.clone()  # A view could not be changed in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        ctx.note(*ctx.saved_tensors, gradient)
        return gradient, None, None


def some_columns(tokens: Tensor) -> Tensor:
    """Evenly spaced columns, enough to estimate how much of a matrix's error GPTQ removes."""
    return tokens[:, :: -(-tokens.shape[1] // _COLUMNS)]


def _measure(
    network: Network, batch: Sequence[Inputs], names: Collection[str], frames: int, seed: list[int]
) -> dict[str, Tensor]:
    layers = {name: network.get_submodule(name.removesuffix(".weight")) for name in names}
    layers[network.tensors.table] = network.table
    sums, watchers = len(batch) * _sums_a_frame(frames), {}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            random = np.random.default_rng([*seed, zlib.crc32(name.encode())])
            watchers[name] = _Watcher(sums, random)
            hooks.enter_context(layer.register_forward_hook(watchers[name].see))
        projection, energy = _projection(network, batch, np.random.default_rng(seed))
        for watcher in watchers.values():
            watcher.is_running_again = True
        projection.backward()
    found = {f"{what}/{n}": v for n, one in watchers.items() for what, v in one.found().items()}
    return found | {"energy/answer": energy.detach().float().cpu()[None]}


def _projection(network: Network, batch: Sequence[Inputs], random: np.random.Generator) -> Tensor:
    """The sum of the answers with random signs, and the sum of their squares."""
    found, terms = answers(TorchEngine(network), batch, ("logits", "actions", "values")), []
    for inputs, said in zip(batch, found, strict=True):
        if "logits" in said:
            # With the answer √p log p, the squared gradient is the KL divergence's curvature.
            logs = said["logits"].float().log_softmax(dim=-1)
            answer = logs * (logs.detach() / 2).exp()
        elif "actions" in said:
            # The scale is [width] or [chunk, width], and any further actions are padding.
            scale = inputs.sample["action_units"][0].astype(np.float32)
            real = said["actions"][: len(scale) if scale.ndim == 2 else None, : scale.shape[-1]]
            answer = real * to_torch(scale, network.device)
        else:
            answer = said["values"]
        signs = random.choice(np.array([-1, 1], np.float32), answer.shape)
        terms.append((answer * to_torch(signs, network.device)).flatten())
    signed = torch.cat(terms)
    return torch.stack([signed.sum(), signed.detach().square().sum()])
