"""Flow matching: the time embedding, the action rows, and the denoising loop."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn import functional

from calib.contracts.sample import Sample
from calib.plugins.models.common.weights import Tensors, linear


class TimeEmbedding:
    def __init__(self, width: int, config: Mapping[str, Any], in_float64: bool = True) -> None:
        shortest, longest = config.get("min_period", 0.004), config.get("max_period", 4.0)
        dtype = torch.float64 if in_float64 else torch.float32
        periods = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, dtype=dtype)
        self._frequencies = 1 / periods * 2 * math.pi

    def __call__(self, time: float) -> torch.Tensor:
        angles = self._frequencies * torch.tensor(time, dtype=torch.float32)
        return torch.cat([angles.sin(), angles.cos()]).float()


class ActionRows:
    """Embeds noisy actions together with the flow time, as EO-1 and SmolVLA do."""

    def __init__(self, tensors: Tensors, config: Mapping[str, Any], in_float64: bool = True):
        self._actions = linear(tensors, "action_in_proj")
        self._mix_in = linear(tensors, "action_time_mlp_in")
        self._mix_out = linear(tensors, "action_time_mlp_out")
        self._time = TimeEmbedding(len(tensors("action_in_proj.bias")), config, in_float64)

    def __call__(self, noisy: torch.Tensor, time: float) -> torch.Tensor:
        rows = self._actions(noisy)
        both = torch.cat([rows, self._time(time).to(rows.device).expand_as(rows)], dim=-1)
        return self._mix_out(functional.silu(self._mix_in(both)))


def flow_times(steps: int) -> list[float]:
    """From 1 down to 1 / `steps`."""
    return [1 - step / steps for step in range(steps)]


def denoise(
    noise: torch.Tensor, steps: int, velocity: Callable[[torch.Tensor, float], torch.Tensor]
) -> torch.Tensor:
    for time in flow_times(steps):
        noise = noise - velocity(noise, time) / steps
    return noise


def in_real_units(normalized: torch.Tensor, sample: Sample) -> torch.Tensor:
    """Without the padding columns. A sample that has no units leaves the values normalised."""
    if "action_units" not in sample:
        return normalized
    scale, offset = torch.tensor(sample["action_units"])
    return torch.addcmul(offset, normalized.cpu()[:, : len(scale)].to(scale.dtype), scale)
