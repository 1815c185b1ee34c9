"""Flow matching: the time embedding, the action rows, and the denoising loop."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.contracts.language_model import Prediction
from calib.contracts.sample import Sample
from calib.nn.decoder import KeyValues, Rows, merged
from calib.nn.network import SIGNAL_ROWS, Network, last_rows


class TimeEmbedding:
    def __init__(self, width: int, config: Mapping[str, Any], in_float64: bool = True) -> None:
        shortest, longest = config.get("min_period", 0.004), config.get("max_period", 4.0)
        dtype = torch.float64 if in_float64 else torch.float32
        periods = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, dtype=dtype)
        self._frequencies = 1 / periods * 2 * math.pi

    def __call__(self, time: float) -> Tensor:
        angles = self._frequencies * torch.tensor(time, dtype=torch.float32)
        return torch.cat([angles.sin(), angles.cos()]).float()


class FlowNetwork(Network):
    """Turns noise into actions, by a velocity that depends on the language model's prefix."""

    keeps_cache = True
    steps: int
    time: TimeEmbedding
    action_in_proj: nn.Linear
    action_time_mlp_in: nn.Linear
    action_time_mlp_out: nn.Linear

    @abstractmethod
    def velocity(self, prefixes: Sequence[Any], noisy: Tensor, time: float) -> Tensor:
        """[samples, chunk, padded width], as `noisy` is."""

    def denoise(self, samples: Sequence[Sample], prefixes: Sequence[Any]) -> Tensor:
        noisy = self.on_device(np.stack([sample["noise"] for sample in samples]))
        for step in range(self.steps):
            noisy = noisy - self.velocity(prefixes, noisy, 1 - step / self.steps) / self.steps
        return noisy

    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        """As an action expert does, which reads the keys and values of all the rows."""
        prefixes = [one.before(len(one.hidden)) for one in sequences]
        chunks = self.denoise(samples, prefixes)
        return [
            Prediction(
                one.hidden,
                range(len(one.hidden)),
                last_rows(SIGNAL_ROWS, len(one.hidden)),
                actions=chunk,
                read=_side_by_side(prefix) if self.use == "replay" else None,
            )
            for one, prefix, chunk in zip(sequences, prefixes, chunks, strict=True)
        ]

    def mount_projections(self, root: str, *names: str) -> None:
        """Upstream keeps the layers around the actions and the state in float32."""
        for name in names:
            self.mount_linear(name, root + name, float32=True)

    def action_rows(self, noisy: Tensor, time: float) -> Tensor:
        """Embeds noisy actions together with the flow time, as EO-1, SmolVLA and pi0 do."""
        rows = self.action_in_proj(noisy)
        both = torch.cat([rows, self.time(time).to(rows).expand_as(rows)], dim=-1)
        mixed: Tensor = self.action_time_mlp_out(functional.silu(self.action_time_mlp_in(both)))
        return mixed.to(self.dtype)


def _side_by_side(prefix: KeyValues) -> Tensor:
    return torch.cat([merged(heads) for pair in prefix.values() for heads in pair], dim=1)


def waves(time: int, count: int, span: int) -> tuple[Tensor, Tensor]:
    """The sines and the cosines of a step's number, at frequencies that fall by 10,000 times over
    `span` of them."""
    angles = time * (torch.arange(count) * (-math.log(10_000) / span)).exp()
    return angles.sin(), angles.cos()
