"""A whole policy, from pixels to actions: a processor and an engine. It imports no torch."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.engine import Engine, Loop, answers
from calib.contracts.guidance import Overlap, guided
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.contracts.sample import Inputs
from calib.files.arrays import Array

if TYPE_CHECKING:
    from calib.nn.network import Network


class Policy:
    def __init__(self, processor: Processor, engine: Engine[Any]) -> None:
        self.processor, self.engine = processor, engine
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
        """The `torch.nn.Module` that its engine runs."""
        if (network := getattr(self.engine, "network", None)) is None:
            raise CalibError(
                f"{self.engine.label} runs in ONNX Runtime, so it has no torch network. Load the "
                "compact policy beside it."
            )
        return cast("Network", network)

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
        inputs = self.processor.inputs(Observation(images, state, task), self._noise(noise))
        loop = guided(self.engine, self.processor, inputs, state, overlap) if overlap else None
        return self.answer([inputs], loop)[0]

    def act_on(
        self, observations: Sequence[Observation], noises: Sequence[Array | None] | None = None
    ) -> list[Array]:
        """`act` for a batch. Up to rounding, each answer depends on its own observation alone."""
        pairs = zip(
            observations, [None] * len(observations) if noises is None else noises, strict=True
        )
        return self.answer([self.processor.inputs(one, self._noise(noise)) for one, noise in pairs])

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

    def _noise(self, given: Array | None) -> Array | None:
        shape = self.processor.noise_shape
        return self._random.standard_normal(shape, np.float32) if shape and given is None else given

    def __repr__(self) -> str:
        processor, label = self.processor, self.engine.label
        state = f", a state of {processor.state_width}" if processor.state_width else ""
        shape = f" [{processor.chunk}, {processor.action_width}]" if processor.chunk else ""
        return f"<Policy {label}: {', '.join(self.cameras)}{state} to {processor.answer}{shape}>"
