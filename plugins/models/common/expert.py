"""The parts of an action expert, a narrow transformer that reads the language model's keys."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch.nn import functional

from calib.contracts.language_model import Prediction
from calib.plugins.models.common.decoder import SIGNAL_ROWS, Decoder, KeyValues, Pass, last_rows
from calib.plugins.models.common.flow import denoise, in_real_units
from calib.plugins.models.common.weights import Tensors

Velocity = Callable[[KeyValues, torch.Tensor, float], torch.Tensor]


class ExpertLayers:
    def __init__(self, decoder: Decoder, tensors: Tensors) -> None:
        self._decoder, self.tensor = decoder, cache(tensors)

    def project(self, layer: int, name: str, rows: torch.Tensor) -> torch.Tensor:
        """To queries, keys or values: [1, heads, rows, size]."""
        flat = functional.linear(rows, self.tensor(f"layers.{layer}.self_attn.{name}_proj.weight"))
        return flat.view(len(rows), -1, self._decoder.config.head_dim).transpose(0, 1)[None]

    def rotated(self, heads: torch.Tensor, first_position: int) -> torch.Tensor:
        positions = first_position + torch.arange(heads.shape[2], device=heads.device)
        cos, sin = self._decoder.rotary(heads, positions[None])
        first, second = heads.chunk(2, dim=-1)
        return torch.as_tensor(heads * cos + torch.cat([-second, first], dim=-1) * sin)

    def attend_with_prefix(
        self, layer: int, rows: torch.Tensor, prefix: KeyValues, causal: bool
    ) -> torch.Tensor:
        """The rows see the whole prefix, and each other. Their positions continue from it."""
        keys, values = prefix.layers[layer]
        start = keys.shape[2]
        q, k, v = (self.project(layer, name, rows) for name in "qkv")
        keys, values = torch.cat([keys, self.rotated(k, start)], 2), torch.cat([values, v], 2)
        mask = torch.ones(len(rows), keys.shape[2], dtype=torch.bool, device=rows.device)
        mask = mask.tril(start) if causal else mask
        return self.attend(layer, self.rotated(q, start), keys, values, mask)

    def attend(
        self,
        layer: int,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None = None,
    ) -> torch.Tensor:
        heads = functional.scaled_dot_product_attention(
            queries, keys, values, mask, enable_gqa=True
        )
        merged = heads[0].transpose(0, 1).flatten(1)
        return functional.linear(merged, self.tensor(f"layers.{layer}.self_attn.o_proj.weight"))

    def mlp(
        self, layer: int, rows: torch.Tensor, activation: Callable[[torch.Tensor], torch.Tensor]
    ) -> torch.Tensor:
        gate, up, down = (
            self.tensor(f"layers.{layer}.mlp.{n}_proj.weight") for n in ("gate", "up", "down")
        )
        inner = activation(functional.linear(rows, gate)) * functional.linear(rows, up)
        return functional.linear(inner, down)


def sample_actions(passes: Sequence[Pass], steps: int, velocity: Velocity) -> list[Prediction]:
    """Denoise each sample's stored noise against its own prefix."""

    def predict(one: Pass) -> Prediction:
        prefix, noise = one.cache, torch.tensor(one.sample["noise"], device=one.hidden.device)
        assert prefix is not None
        actions = denoise(noise, steps, lambda noisy, time: velocity(prefix, noisy, time))
        rows = len(one.hidden)
        output = in_real_units(actions, one.sample)
        return Prediction(one.hidden, range(rows), last_rows(SIGNAL_ROWS, rows), actions=output)

    return [predict(one) for one in passes]
