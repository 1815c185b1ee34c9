"""OFT's variants: the noise schedule of its diffusion head, and FiLM's towers.

OFT saves those towers in a file of their own, with their LoRA not yet merged.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.engine import Loop
from calib.contracts.tensor_index import TensorIndex
from calib.files.arrays import Array

NOISE_PREDICTOR = "action_head.noise_predictor.mlp_resnet"
_TRAINING_STEPS = 50
FILM = "film"
"""The prefix that calib gives that file's tensors, since the shards' unused towers have their
names."""
_LARGEST_ALPHA = 16


@dataclass(frozen=True)
class Schedule(Loop):
    signal: Sequence[float] = ()
    """The share of the variance that is left of the actions, at each time of training."""

    @classmethod
    def of(cls, training_steps: int | None, steps: int | None) -> Self:
        """No file records either number, so both default to those of OFT's script."""
        total = training_steps or _TRAINING_STEPS
        steps = steps or total
        if steps > total:
            raise CalibError(
                f"{steps} diffusion steps are more than the {total} that the head was trained "
                "with. Lower model.num_steps, or correct model.diffusion_training_steps."
            )
        curve = np.cos((np.arange(total + 1) / total + 0.008) / 1.008 * np.pi / 2) ** 2
        betas = np.minimum(1 - curve[1:] / curve[:-1], 0.999).astype(np.float32)
        times = [step * (total // steps) for step in reversed(range(steps))]
        return cls(times, np.cumprod(1 - betas).tolist())

    def time_for(self, noise: Array) -> int:
        """Draw one of the sampling times. The noise seeds the draw, so a sample decides its
        time."""
        return int(np.random.default_rng(noise.view(np.uint32).ravel()).choice(self.times))

    def advance(self, context: Mapping[str, Any], output: Mapping[str, Any], step: int) -> Any:
        """The actions at the next time, given the noise that the head sees in them."""
        now, later = self.signal[int(self.times[step])], self.times[step + 1 :]
        then = self.signal[int(later[0])] if later else 1.0
        noisy, noise = context["actions"], output["noise"]
        clean = ((noisy - math.sqrt(1 - now) * noise) / math.sqrt(now)).clip(-1, 1)
        return {"actions": math.sqrt(then) * clean + math.sqrt(1 - then) * noise}


def film_scale(layer: str, rank: int) -> float:
    """OFT reads no setting for these towers, and derives LoRA's alpha from its rank."""
    return min(rank, _LARGEST_ALPHA) / rank


class FilmTensors(TensorIndex):
    """OFT loads that file only with its LoRA in it, so a merged matrix is saved as the base's."""

    def saved_as(self, name: str) -> tuple[str, ...]:
        checkpoint, (layer, _, kind) = self.checkpoint, name.rpartition(".")
        if name.startswith(f"{FILM}.") and not checkpoint.compact:
            saved = checkpoint.files.arrays(checkpoint.attached[FILM])
            if (wrapped := f"{layer}.base_layer.{kind}").removeprefix(f"{FILM}.") in saved:
                update = [f"{layer}.lora_B.default.weight"] if kind == "weight" else []
                return wrapped, *update
        return super().saved_as(name)
