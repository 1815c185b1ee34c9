"""The noise schedule of OFT's diffusion head: squared cosine, sampled by DDIM."""

import math
from typing import TYPE_CHECKING

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array

if TYPE_CHECKING:
    from torch import Tensor

NOISE_PREDICTOR = "action_head.noise_predictor.mlp_resnet"
_TRAINING_STEPS = 50


class Schedule:
    def __init__(self, training_steps: int | None, steps: int | None) -> None:
        """No file records either number."""
        total = training_steps or _TRAINING_STEPS
        steps = steps or total
        if steps > total:
            raise CalibError(
                f"model.diffusion_steps={steps} is more than the {total} that the head was trained "
                "with. Lower it, or correct model.diffusion_training_steps."
            )
        curve = np.cos((np.arange(total + 1) / total + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999).astype(np.float32)
        self.signal: list[float] = np.cumprod(1 - betas).tolist()
        """The share of the variance that is left of the actions, at each time."""
        self._stride = total // steps
        self.times = [step * self._stride for step in reversed(range(steps))]
        """Those of sampling, from the noisiest."""

    def noised(self, actions: Array, noise: Array, time: int) -> Array:
        signal = self.signal[time]
        return np.asarray(math.sqrt(signal) * actions + math.sqrt(1 - signal) * noise, np.float32)

    def time_for(self, noise: Array) -> int:
        """One of those of sampling. It is drawn from the noise, so that a sample decides it."""
        return int(np.random.default_rng(noise.view(np.uint32).ravel()).choice(self.times))

    def step(self, noisy: "Tensor", noise: "Tensor", time: int) -> "Tensor":
        """The actions at the next time, given the noise that the head sees in them."""
        now = self.signal[time]
        then = self.signal[time - self._stride] if time else 1.0
        clean = ((noisy - math.sqrt(1 - now) * noise) / math.sqrt(now)).clamp(-1, 1)
        return math.sqrt(then) * clean + math.sqrt(1 - then) * noise
