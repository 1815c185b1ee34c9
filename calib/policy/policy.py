"""A whole policy, from pixels to actions: a processor and a network."""

from collections.abc import Mapping, Sequence
from itertools import chain

import numpy as np
import torch

from calib.base.errors import CalibError
from calib.base.runtime import exact_float32
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor
from calib.files.arrays import Array
from calib.nn.network import Network


class Policy:
    def __init__(self, processor: Processor, network: Network) -> None:
        self.processor, self.network = processor, network
        self._random = np.random.default_rng(0)

    @property
    def cameras(self) -> list[str]:
        """The names that `act` takes."""
        return self.processor.present_cameras

    @property
    def nbytes(self) -> int:
        """The memory that its weights take."""
        held = chain(self.network.parameters(), self.network.buffers())
        return sum(tensor.numel() * tensor.itemsize for tensor in held)

    def act(
        self,
        images: Mapping[str, Array],
        state: Array | None = None,
        task: str = "",
        noise: Array | None = None,
    ) -> Array:
        """float32 [chunk, action width], in the units of the training data.

        Without `noise`, a policy that needs some draws it from a generator of its own.
        """
        return self.act_on([Observation(images, state, task)], [noise])[0]

    def act_on(
        self, observations: Sequence[Observation], noises: Sequence[Array | None] | None = None
    ) -> list[Array]:
        """The same for a batch. Up to rounding, each answer depends on its observation alone."""
        pairs = zip(
            observations, [None] * len(observations) if noises is None else noises, strict=True
        )
        batch = [self.processor.inputs(one, self._noise(noise)) for one, noise in pairs]
        with torch.inference_mode(), exact_float32():
            answers = [a.float().cpu().numpy() for a in self.network.act(batch)] if batch else []
        chunks = [self.processor.actions(a, i.sample) for a, i in zip(answers, batch, strict=True)]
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
        processor, label = self.processor, self.network.tensors.checkpoint.label
        state = f", a state of {processor.state_width}" if processor.state_width else ""
        shape = f" [{processor.chunk}, {processor.action_width}]" if processor.chunk else ""
        return f"<Policy {label}: {', '.join(self.cameras)}{state} to {processor.answer}{shape}>"
