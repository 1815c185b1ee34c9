"""pi0.5's weights at work. No file gives its sizes, so they come from the tensors' shapes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import GemmaConfig, SiglipVisionConfig, SiglipVisionModel

from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Batch, Decoder, KeyValues, following
from calib.nn.flow import FlowNetwork, TimeEmbedding
from calib.nn.letterbox import letterbox
from calib.nn.network import Embedded, by_sample
from calib.plugins.models.pi05.processor import PATCH

if TYPE_CHECKING:
    from calib.plugins.models.pi05 import Pi05

_VISION_HEADS, _HEADS, _KEY_VALUE_HEADS = 16, 8, 1
_EPS = 1e-6


class Pi05Network(FlowNetwork):
    tower: nn.Module
    projector: nn.Linear
    time_mlp_in: nn.Linear
    time_mlp_out: nn.Linear
    expert: Decoder
    action_out_proj: nn.Linear

    def __init__(self, model: "Pi05", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._size = model.config["image_resolution"]
        self._fill = -1.0 if model.options.prompt_style == "lerobot_0_4" else 0.0
        if use != "replay":
            self._mount_vision(f"{model.paligemma}model.")
        if use != "embed":
            language = Decoder("gemma", self._gemma(self.tensors.language), use != "replay")
            self.mount("language", self.tensors.language, language)
            self._mount_expert(model.root, model.config)
        self.mount_table()

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        height, width = self._size
        pixels = [
            letterbox(picture, height, width, self.device, centred=True, fill=self._fill)
            for inputs in batch
            for picture in inputs.pictures
        ]
        images = self.projector(self.tower(torch.stack(pixels)).last_hidden_state)
        return [
            {"inputs_embeds": self.assemble(sample, {Segment.IMAGE: own})}
            for sample, own in by_sample(images, batch)
        ]

    def token_rows(self, sample: Sample) -> Tensor:
        rows = self.look_up(sample["input_ids"])
        return rows * rows.new_tensor(math.sqrt(rows.shape[1]))

    def velocity(self, prefixes: Sequence[KeyValues], noisy: Tensor, time: float) -> Tensor:
        embedded = self.time(time).to(noisy)
        condition = functional.silu(self.time_mlp_out(functional.silu(self.time_mlp_in(embedded))))
        pairs = zip(prefixes, self.action_in_proj(noisy).to(self.dtype), strict=True)
        final = self.expert([following(prefix, x, causal=False) for prefix, x in pairs], condition)
        return torch.as_tensor(self.action_out_proj(torch.stack(final).float()))

    def _mount_vision(self, root: str) -> None:
        """Upstream keeps the tower and the projector in float32 even when the rest is bfloat16."""
        names = (
            f"{root}vision_tower{infix}.post_layernorm.weight" for infix in (".vision_model", "")
        )
        path = self.tensors.checkpoint.first_of(*names).removesuffix(".post_layernorm.weight")
        inner, width = self.tensors.shape(f"{path}.encoder.layers.0.mlp.fc1.weight")
        config = SiglipVisionConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=self.tensors.count(f"{path}.encoder.layers"),
            num_attention_heads=_VISION_HEADS,
            image_size=self._size[0],
            patch_size=PATCH,
        )
        config.vision_use_head = False
        self.mount("tower", path, SiglipVisionModel(config), float32=True)
        self.mount_linear("projector", f"{root}multi_modal_projector.linear", float32=True)

    def _mount_expert(self, root: str, policy: dict[str, Any]) -> None:
        self.mount_projections(root, "time_mlp_in", "time_mlp_out", "action_in_proj")
        path = f"{root}paligemma_with_expert.gemma_expert.model"
        expert = self.mount("expert", path, Decoder("gemma", self._gemma(path)))
        width = expert.config.hidden_size
        expert.layers = nn.ModuleList(TimedLayer(layer, width) for layer in expert.layers)
        expert.norm = FinalNorm(width)
        norms = (
            name
            for name, module in expert.named_modules(prefix=path)
            if isinstance(module, TimedNorm)
        )
        self.in_float32.update(norms)
        self.mount_projections(root, "action_out_proj")
        self.steps, self.time = policy["num_inference_steps"], TimeEmbedding(width, policy)

    def _gemma(self, path: str) -> GemmaConfig:
        inner, width = self.tensors.shape(f"{path}.layers.0.mlp.up_proj.weight")
        return GemmaConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=self.tensors.count(f"{path}.layers"),
            num_attention_heads=_HEADS,
            num_key_value_heads=_KEY_VALUE_HEADS,
            head_dim=self.tensors.shape(f"{path}.layers.0.self_attn.q_proj.weight")[0] // _HEADS,
            hidden_act="gelu_pytorch_tanh",
            rms_norm_eps=_EPS,
        )


class TimedNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.dense = nn.Linear(width, 3 * width)

    def forward(self, x: Tensor, condition: Tensor) -> Any:
        """The rows normed and modulated by the time, and the gate for what follows from them."""
        scale, shift, gate = self.dense(condition).chunk(3)
        normed = functional.rms_norm(x.float(), [x.shape[-1]], eps=_EPS) * (1 + scale) + shift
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
