"""What the networks with a flow-matching head share: the time's embedding and the action tokens."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.contracts.sample import Sample
from calib.nn.decoder import Decoder, kv_cache, merged
from calib.nn.network import SIGNAL_ROWS, Network, last_rows
from calib.nn.tensors import Tensors


class TimeEmbedding(nn.Module):
    """The sines and cosines of 2π × time / period, for periods in a geometric series."""

    coarse: Tensor
    fine: Tensor

    def __init__(self, width: int, config: Mapping[str, Any], in_float64: bool = True) -> None:
        super().__init__()
        shortest, longest = config.get("min_period", 0.004), config.get("max_period", 4.0)
        dtype, self._is_precise = torch.float64 if in_float64 else torch.float32, in_float64
        periods = shortest * (longest / shortest) ** torch.linspace(0, 1, width // 2, dtype=dtype)
        rates = 1 / periods
        coarse = rates.half().float() if in_float64 else rates
        self.register_buffer("coarse", coarse, persistent=False)
        self.register_buffer("fine", (rates - coarse).float(), persistent=False)

    def forward(self, times: Tensor) -> Tensor:
        """Embed [n] times as [n, width]."""
        times = times[:, None]
        angles = self.coarse * 2 * math.pi * times
        if self._is_precise:
            # Some devices lack float64. Numbers of 11 bits have an exact product in float32, so
            # the whole turns can be dropped from it before anything is rounded.
            rough = (times * 2**11).round() / 2**11
            turns = (rough * self.coarse) % 1 + (times - rough) * self.coarse + times * self.fine
            angles = 2 * math.pi * turns
        return torch.cat([angles.sin(), angles.cos()], dim=1)


def waves(times: Tensor, count: int, span: int) -> tuple[Tensor, Tensor]:
    """The sines and cosines [n, count] of time × 10,000^(-i / span), for each i below `count`."""
    rates = (torch.arange(count, device=times.device) * (-math.log(10_000) / span)).exp()
    angles = times[:, None] * rates
    return angles.sin(), angles.cos()


def at_step(context: Tensors, name: str) -> Tensor:
    """This step's row [1, ...] of a tensor that `prefill` computed for all the times at once."""
    return context[name].index_select(0, context["step"])


def padded(values: Tensor, width: int) -> Tensor:
    """Append zeros to the last axis, up to this width."""
    return functional.pad(values, (0, width - values.shape[-1]))


class FlowNetwork(Network):
    """Gives a `velocity` for noisy actions. By default the decoder `expert` computes that from the
    language model's KV cache, and `action_out_proj` reads it out."""

    expert: Decoder

    def step(self, context: Tensors) -> Tensors:
        x = self.embed_actions(context["actions"], at_step(context, "time"))
        return {"velocity": self.action_out_proj(self.expert(x, context)["hidden"].float())}

    def compared_tokens(self, sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        end = len(sample["inputs_embeds"])
        return range(end), last_rows(SIGNAL_ROWS, end)

    def prefix(self, inputs: Tensors) -> dict[str, Tensor]:
        """The KV cache of all the tokens. A replay also gets what its report compares."""
        read = self.read(inputs, cache=True)
        cache = kv_cache(read)
        if self.use != "replay":
            return cache
        return {**read, "read": torch.cat([merged(heads) for heads in cache.values()], dim=2)}

    def positions_after(self, inputs: Tensors, count: int) -> Tensor:
        """[1, count]: the positions of tokens that follow the language model's."""
        prefix = inputs["inputs_embeds"]
        return prefix.shape[1] + torch.arange(count, device=prefix.device)[None]

    def mount_projections(self, root: str, *names: str) -> None:
        """Upstream keeps the layers around the actions and the state in float32."""
        for name in names:
            self.mount_linear(name, root + name, float32=True)

    def embed_actions(self, noisy: Tensor, time: Tensor) -> Tensor:
        """Embeds noisy actions with the time's embedding [1 or batch, width], as pi0 does."""
        x = self.action_in_proj(noisy)
        both = torch.cat([x, time[:, None].expand_as(x)], dim=-1)
        mixed: Tensor = self.action_time_mlp_out(functional.silu(self.action_time_mlp_in(both)))
        return mixed.to(self.dtype)
