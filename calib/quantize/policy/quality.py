"""How far a saved policy is from its original, on held-out observations."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.base.terminal import progress
from calib.contracts.engine import Engine, answers
from calib.contracts.sample import Inputs
from calib.files.arrays import Array, StoredArray
from calib.files.compact import PackedArray
from calib.nn.engine import TorchEngine
from calib.nn.network import Network
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.policy.weights import Stored, release, streamed
from calib.quantize.inputs import Frames
from calib.quantize.measures import relative_error
from calib.quantize.policy.behaviour import differences, moved_and_relit
from calib.quantize.policy.holding import is_small
from calib.quantize.stacks import Stack, find_stacks, remembering, replacing
from calib.quantize.target import InputRounding

Roundings = Mapping[str, InputRounding]
"""What a runtime that calib does not run does to the input of each matrix, by the matrix's name."""


class Holdout:
    def __init__(
        self, original: PolicyModel, stepped: PolicyModel, frames: Frames, runtime: Runtime
    ) -> None:
        """`original` takes its checkpoint's own number of steps. `stepped` is the same weights with
        the quantized policy's number, so that the error of taking fewer steps counts too."""
        self._original, self._stepped = original, stepped
        self._frames, self._runtime = frames, runtime
        self._towers_outputs: dict[str, dict[str, Tensor]] = defaultdict(dict)

    def ask_the_original(self) -> None:
        """Call this before loading the saved policy, so that the two are not in memory together."""
        _ = self._exact, self._exact_when_moved

    def errors(self, saved: Policy, own: Frames, roundings: Roundings) -> dict[str, Any]:
        """`saved` is the policy as it loads, and `own` the frames as its files prepare them."""
        with ExitStack() as stack:
            if isinstance(saved.engine, TorchEngine):
                stack.enter_context(self._as_run(saved.network, "compact", roundings))
            rough = _answers(saved.engine, own, "The quantized policy")
            moved = _answers(saved.engine, own.changed(moved_and_relit), "The same, shifted")
        shifted = {"shifted_action_error": relative_error(moved, self._exact_when_moved)}
        return differences(rough, self._exact, self._frames) | shifted

    def explanations(
        self, compact: PolicyModel, plain: Stored | None, roundings: Roundings, seed: int
    ) -> dict[str, Any]:
        """The error of each part alone, and the yardsticks. `plain` gives the same types rounded to
        the nearest, unless that is what was saved."""
        tensors, stepped = self._stepped.tensors, self._stepped

        def only(part: str, name: str) -> StoredArray:
            is_in_part = tensors.part(tensors.stored_name(name)) == part
            return (compact.tensors if is_in_part else tensors).stored(name)

        yardsticks: dict[str, float | None] = dict.fromkeys(("plain", "noise", "steps"))
        unrounded, by_part = self._exact, {}
        if stepped.num_steps != self._original.num_steps:
            unrounded = self._streamed("The original, with these steps", stepped)
            yardsticks["steps"] = relative_error(unrounded, self._exact)
        assert compact.checkpoint.compact is not None
        for part in dict.fromkeys(map(tensors.part, compact.checkpoint.compact.types)):
            weights = partial(only, part), "compact" if part == "vision" else "original", roundings
            rough = self._streamed(f"Only {part} rounded", stepped, *weights)
            by_part[part] = relative_error(rough, unrounded)
        if plain:
            rough = self._streamed("Rounded plainly", stepped, plain, "plain", roundings)
            yardsticks["plain"] = relative_error(rough, self._exact)
        if self._frames.processors[0].noise_shape is not None:
            rough = self._streamed("The original, with other noise", self._original, seed=seed)
            yardsticks["noise"] = relative_error(rough, self._exact)
        return {"error_by_part": by_part, "yardsticks": yardsticks}

    def error_with(self, compact: PolicyModel, roundings: Roundings, label: str) -> float:
        """The error in another runtime, which rounds the inputs in this way."""
        rough = self._streamed(label, self._stepped, compact.tensors.stored, label, roundings)
        return relative_error(rough, self._exact)

    @cached_property
    def _exact(self) -> list[Array]:
        return self._streamed("The original", self._original)

    @cached_property
    def _exact_when_moved(self) -> list[Array]:
        moved = self._frames.changed(moved_and_relit)
        return self._streamed("The original, shifted", self._original, frames=moved)

    @cached_property
    def _towers(self) -> list[Stack]:
        network = streamed(self._original.network(), self._runtime)
        stacks = find_stacks(network, self._frames.inputs(0), only_embed=True)
        vision = set(network.parts["vision"])
        release(network)
        return [stack for stack in stacks if vision.issuperset(stack.blocks) and stack.blocks[1:]]

    def _streamed(
        self,
        title: str,
        model: PolicyModel,
        stored: Stored | None = None,
        tower: str = "original",
        roundings: Roundings | None = None,
        *,
        frames: Frames | None = None,
        seed: int | None = None,
    ) -> list[Array]:
        """The answers with other weights, which are loaded a block at a time."""
        network, rounded = model.network(), {}
        streamed(network, self._runtime, stored, keep=is_small(network, self._runtime))
        if stored and roundings:  # Only the matrices that are packed now round their inputs.
            rounded = {n: one for n, one in roundings.items() if isinstance(stored(n), PackedArray)}
        with self._as_run(network, tower, rounded):
            found = _answers(TorchEngine(network), frames or self._frames, title, seed)
        release(network)
        return found

    @contextmanager
    def _as_run(self, network: Network, tower: str, roundings: Roundings) -> Iterator[None]:
        """The vision tower takes most of the time, so runs that name the same `tower` share its
        outputs."""
        with ExitStack() as stack:
            for name, rounding in roundings.items():
                layer = network.get_submodule(name.removesuffix(".weight"))
                stack.enter_context(layer.register_forward_pre_hook(partial(_rounding, rounding)))
            with replacing(network, remembering(self._towers, self._towers_outputs[tower])):
                yield


def _rounding(rounding: Callable[[Tensor], Tensor], _: object, arguments: tuple[Tensor]) -> Tensor:
    return rounding(arguments[0])


@torch.no_grad()
def _answers(
    engine: Engine[Any], frames: Frames, title: str, noise_seed: int | None = None
) -> list[Array]:
    kind, found = frames.processors[0].answer, {}
    with progress(title, len(frames), "frame") as bar:
        for span in frames.full_spans:
            batch = [frames.inputs(index) for index in span]
            if noise_seed is not None:
                pairs = zip(span, batch, strict=True)
                batch = [_with_other_noise(inputs, [noise_seed, index]) for index, inputs in pairs]
            padded = (
                engine.network.of_equal_length(batch) if isinstance(engine, TorchEngine) else batch
            )
            said = answers(engine, padded, [kind])
            for index, inputs, own in zip(span, batch, said, strict=True):
                normalized = engine.array(own[kind].reshape(len(own[kind]), -1))
                found[index] = frames.processors[index].actions(normalized, inputs.sample)
            bar.update(len(batch))
    if not all(np.isfinite(answer).all() for answer in found.values()):
        raise CalibError(
            "The policy gives NaN or infinity on the holdout. Check the checkpoint's statistics "
            "and the data, or choose a larger type."
        )
    return [found[index] for index in range(len(frames))]


def _with_other_noise(inputs: Inputs, seed: list[int]) -> Inputs:
    noise = np.random.default_rng(seed).standard_normal(inputs.sample["noise"].shape, np.float32)
    return replace(inputs, sample=inputs.sample | {"noise": noise})
