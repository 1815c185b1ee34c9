"""A whole policy, from pixels to actions: a processor and an engine. It imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from calib.base.errors import CalibError
from calib.base.paths import user_path
from calib.base.runtime import Runtime
from calib.contracts.engine import Engine, Loop, answers
from calib.contracts.guidance import Overlap, guided
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.contracts.sample import Inputs, Sample, sequence_length
from calib.files.arrays import Array

if TYPE_CHECKING:
    from calib.nn.network import Network

_FRAMES_TOGETHER, _TOKENS_TOGETHER = 16, 4096


@dataclass(frozen=True)
class Origin:
    """How `calib.load_policy` made a policy, so that the unchanged one can be made again."""

    model: dict[str, Any]
    """The `model` group, as it was given."""
    runtime: Runtime
    unpack: bool
    network: Callable[[], "Network"]
    """Builds the network anew, without weights."""


class Policy:
    def __init__(self, processor: Processor, engine: Engine[Any]) -> None:
        self.processor, self.engine = processor, engine
        self.origin: Origin | None = None
        self._random = np.random.default_rng(0)

    @property
    def cameras(self) -> list[str]:
        """The names that `act` takes."""
        return self.processor.present_cameras

    @property
    def nbytes(self) -> int:
        """The memory that its weights take."""
        return self.engine.nbytes

    @property
    def network(self) -> "Network":
        """The `torch.nn.Module` that it runs. Hooks and changed weights take effect at once."""
        if (ordinary := getattr(self.engine, "ordinary_network", None)) is None:
            raise CalibError(
                f"{self.engine.label} runs in ONNX Runtime, so it has no torch network. Load the "
                "compact policy beside it."
            )
        return cast("Network", ordinary())

    def act(
        self,
        images: Mapping[str, Array],
        state: Array | None = None,
        task: str = "",
        noise: Array | None = None,
        overlap: Overlap | None = None,
    ) -> Array:
        """float32 [chunk, action width], in the units of the training data.

        Without `noise`, a policy that needs some draws it from a generator of its own. With
        `overlap`, the chunk goes on from the previous one.
        """
        inputs = self.inputs(Observation(images, state, task), noise)
        loop = guided(self.engine, self.processor, inputs, state, overlap) if overlap else None
        return self.answer([inputs], loop)[0]

    def act_on(
        self,
        observations: Sequence[Observation | Sample],
        noises: Sequence[Array | None] | None = None,
    ) -> list[Array]:
        """`act` for a batch, or for a set of observations or any part of one, with its stored
        noise. Up to rounding, each answer depends on its own observation alone."""
        noises = [None] * len(observations) if noises is None else noises
        inputs = (self.inputs(*pair) for pair in zip(observations, noises, strict=True))
        if all(isinstance(one, Observation) for one in observations):
            return self.answer(list(inputs)) if observations else []
        return [chunk for batch in in_batches(inputs) for chunk in self.answer(batch)]

    def inputs(self, seen: Observation | Sample, noise: Array | None = None) -> Inputs:
        """What the network takes for an observation, or for a sample of a set of observations."""
        read = getattr(seen, "observation", None) if isinstance(seen, Mapping) else None
        observation = read() if read else seen
        if not isinstance(observation, Observation):
            raise CalibError(
                f"A {type(seen).__name__} is no observation. Give a set of observations, or a "
                "list of its samples or of calib.Observation."
            )
        if noise is None and (shape := self.processor.noise_shape):
            noise = observation.noise
            if noise is None or noise.shape != shape:  # The set may be of another family.
                row = getattr(seen, "row", None)  # A set's sample always gets the same noise.
                random = self._random if row is None else np.random.default_rng(row)
                noise = random.standard_normal(shape, np.float32)
        return self.processor.inputs(observation, noise)

    def answer(self, batch: Sequence[Inputs], loop: Loop | None = None) -> list[Array]:
        """`act_on` for observations that the processor has already turned into inputs."""
        kind = self.processor.answer
        with self.engine.acting():
            answered = answers(self.engine, batch, [kind], loop)
            found = [self.engine.array(one[kind]) for one in answered]
        chunks = [
            self.processor.actions(normalized.reshape(len(normalized), -1), inputs.sample)
            for normalized, inputs in zip(found, batch, strict=True)
        ]
        if not all(np.isfinite(chunk).all() for chunk in chunks):
            raise CalibError(
                "The policy's answer is NaN or infinite. Check the state, and the checkpoint's "
                "weights and statistics."
            )
        return chunks

    def save(self, folder: str | PathLike[str], *, drop_hooks: bool = False) -> Path:
        """Write its checkpoint into a new folder, with the weights that it has now.

        No file can hold a hook, so a policy that has any is refused, unless `drop_hooks` is set.
        """
        network, origin = self.network, self.loaded_from()

        from calib.policy.saving import save

        return save(network, origin.network(), user_path(folder), drop_hooks)

    def loaded_from(self) -> Origin:
        if self.origin is None:
            raise CalibError(
                "This policy's checkpoint is not known. Load it with calib.load_policy."
            )
        return self.origin

    def __copy__(self) -> Self:
        """It shares the weights, so it need not take them out of the kernels' layout."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        if hasattr(self.engine, "network"):
            _ = self.network  # Weights in the kernels' layout cannot be copied.
        return vars(self)

    def __repr__(self) -> str:
        processor, label = self.processor, self.engine.label
        state = f", a state of {processor.state_width}" if processor.state_width else ""
        shape = f" [{processor.chunk}, {processor.action_width}]" if processor.chunk else ""
        return f"<Policy {label}: {', '.join(self.cameras)}{state} to {processor.answer}{shape}>"


def in_batches(inputs: Iterable[Inputs], size: int | None = None) -> Iterator[list[Inputs]]:
    """Batches of `size` samples, or by default of as many as keep the memory small."""
    batch: list[Inputs] = []
    for one in inputs:
        batch.append(one)
        is_long = sum(sequence_length(own.sample) for own in batch) >= _TOKENS_TOGETHER
        if len(batch) == (size or _FRAMES_TOGETHER) or (is_long and not size):
            yield batch
            batch = []
    if batch:
        yield batch
