"""pi0.5's expert, whose norms are modulated by the flow's time."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.contracts.sample import Segment
from calib.nn.flow import at_step
from calib.nn.network import Stage
from calib.nn.tensors import Tensors
from calib.plugins.models.pi0.network import EPS, PaliGemmaNetwork

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0


class Pi05Network(PaliGemmaNetwork):
    expert_inputs = ("time_mlp_in", "time_mlp_out", "action_in_proj")

    def prefill(self, inputs: Tensors) -> Tensors:
        """Every norm's modulation depends on the time alone, so all are computed here."""
        context = self.prefix(inputs)
        positions = self.positions_after(inputs, inputs["noise"].shape[1])
        time = self.time_mlp_in(self.time(inputs["times"]))
        time = functional.silu(self.time_mlp_out(functional.silu(time)))
        norms = (module for module in self.expert.modules() if isinstance(module, TimedNorm))
        context["modulations"] = torch.stack([norm(time) for norm in norms], dim=1)
        return context | self.expert.rotation(positions, self.dtype)

    def step(self, context: Tensors) -> Tensors:
        modulations = at_step(context, "modulations")[0]
        x = self.action_in_proj(context["actions"]).to(self.dtype)
        for number, layer in enumerate(self.expert.layers):
            x = layer(x, context, modulations[2 * number : 2 * number + 2])
        final, _ = modulated(x, modulations[-1])
        return {"velocity": self.action_out_proj(final.float())}

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if self.lies_in(layer, "expert", "time_mlp_in", "time_mlp_out") and stage == "prefill":
            return Segment.TIME
        return super().segments_of(layer, x, stage, segments)

    def _mount_expert(self, model: "Pi0") -> None:
        super()._mount_expert(model)
        expert, width = self.expert, self.expert.config.hidden_size
        expert.layers = nn.ModuleList(TimedLayer(layer, width) for layer in expert.layers)
        expert.norm = TimedNorm(width)
        modules = expert.named_modules(prefix=self.paths["expert"])
        self.in_float32.update(name for name, module in modules if isinstance(module, TimedNorm))


class TimedNorm(nn.Module):
    """Turns the time into a norm's scale, shift and gate."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, time: Tensor) -> Tensor:
        return self.dense(time)  # type: ignore[no-any-return]


def modulated(x: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
    """The tokens normed, scaled and shifted, and the gate for what is computed from them."""
    scale, shift, gate = modulation.chunk(3)
    normed = functional.rms_norm(x.float(), [x.shape[-1]], eps=EPS) * (1 + scale) + shift
    return normed.to(x.dtype), gate.to(x.dtype)


class TimedLayer(nn.Module):
    called_apart = ("input_layernorm", "post_attention_layernorm")

    def __init__(self, plain: Any, width: int) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = TimedNorm(width), plain.self_attn
        self.post_attention_layernorm, self.mlp = TimedNorm(width), plain.mlp

    def forward(self, x: Tensor, context: Tensors, modulations: Tensor) -> Tensor:
        normed, gate = modulated(x, modulations[0])
        x = x + gate * self.self_attn(normed, context)[0]
        normed, gate = modulated(x, modulations[1])
        return x + gate * self.mlp(normed)  # type: ignore[no-any-return]
