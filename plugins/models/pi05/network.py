"""pi0.5's expert, whose norms are modulated by the flow's time."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.nn.decoder import Batch, KeyValues, following
from calib.plugins.models.pi0.network import EPS, PaliGemmaNetwork

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0


class Pi05Network(PaliGemmaNetwork):
    expert_inputs = ("time_mlp_in", "time_mlp_out", "action_in_proj")
    time_mlp_in: nn.Linear
    time_mlp_out: nn.Linear

    def velocity(self, prefixes: Sequence[KeyValues], noisy: Tensor, time: float) -> Tensor:
        embedded = self.time(time).to(noisy)
        condition = functional.silu(self.time_mlp_out(functional.silu(self.time_mlp_in(embedded))))
        pairs = zip(prefixes, self.action_in_proj(noisy).to(self.dtype), strict=True)
        final = self.expert([following(prefix, x, causal=False) for prefix, x in pairs], condition)
        return torch.as_tensor(self.action_out_proj(torch.stack(final).float()))

    def _mount_expert(self, model: "Pi0") -> None:
        super()._mount_expert(model)
        expert, width = self.expert, self.expert.config.hidden_size
        expert.layers = nn.ModuleList(TimedLayer(layer, width) for layer in expert.layers)
        expert.norm = FinalNorm(width)
        modules = expert.named_modules(prefix=self.paths["expert"])
        self.in_float32.update(name for name, module in modules if isinstance(module, TimedNorm))


class TimedNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Any:
        """The rows normed and modulated by the time, and the gate for what follows from them."""
        scale, shift, gate = self.dense(condition).chunk(3)
        normed = functional.rms_norm(x.float(), [x.shape[-1]], eps=EPS) * (1 + scale) + shift
        return normed.to(x.dtype), gate.to(x.dtype)


class FinalNorm(TimedNorm):
    def forward(self, x: Tensor, condition: Tensor) -> Any:
        return super().forward(x, condition)[0]


class TimedLayer(nn.Module):
    def __init__(self, plain: Any, width: int) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = TimedNorm(width), plain.self_attn
        self.post_attention_layernorm, self.mlp = TimedNorm(width), plain.mlp

    def forward(self, x: Tensor, batch: Batch, condition: Tensor) -> Tensor:
        normed, gate = self.input_layernorm(x, condition)
        x = x + gate * self.self_attn(normed, batch)
        normed, gate = self.post_attention_layernorm(x, condition)
        return torch.as_tensor(x + gate * self.mlp(normed))
