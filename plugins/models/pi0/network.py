"""pi0's weights at work. No file gives its sizes, so they come from the tensors' shapes."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GemmaConfig, SiglipVisionConfig, SiglipVisionModel

from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Decoder, KeyValues, following
from calib.nn.flow import FlowNetwork, TimeEmbedding
from calib.nn.letterbox import letterbox
from calib.nn.network import Embedded, by_sample
from calib.plugins.models.pi0.processor import PATCH
from calib.processing.robot import padded

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0

_VISION_HEADS, _HEADS, _KEY_VALUE_HEADS = 16, 8, 1
EPS = 1e-6


class PaliGemmaNetwork(FlowNetwork):
    """All that pi0 and pi0.5 share. They differ in how the expert gets the time and the state."""

    expert_inputs: tuple[str, ...]
    """The projections that make the expert's rows."""
    tower: nn.Module
    projector: nn.Linear
    expert: Decoder
    action_out_proj: nn.Linear

    def __init__(self, model: "Pi0", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._size = model.config["image_resolution"]
        self._fill = -1.0 if model.is_of_lerobot_0_4 else 0.0
        if use != "replay":
            self._mount_vision(f"{model.paligemma}model.")
        if use != "embed":
            language = Decoder("gemma", self._gemma(self.tensors.language), use != "replay")
            self.mount("language", self.tensors.language, language)
            self._mount_expert(model)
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

    def _mount_expert(self, model: "Pi0") -> None:
        for name in self.expert_inputs:  # Upstream also takes pi0's time layers by pi0.5's names.
            spellings = (name, name.replace("action_time", "time"))
            found = model.checkpoint.first_of(*(f"{model.root}{s}.weight" for s in spellings))
            self.mount_linear(name, found.removesuffix(".weight"), float32=True)
        path = f"{model.root}paligemma_with_expert.gemma_expert.model"
        expert = self.mount("expert", path, Decoder("gemma", self._gemma(path)))
        self.mount_projections(model.root, "action_out_proj")
        self.steps = model.config["num_inference_steps"]
        self.time = TimeEmbedding(expert.config.hidden_size, model.config)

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
            rms_norm_eps=EPS,
        )


class Pi0Network(PaliGemmaNetwork):
    expert_inputs = ("state_proj", "action_in_proj", "action_time_mlp_in", "action_time_mlp_out")
    state_proj: nn.Linear

    def denoise(self, samples: Sequence[Sample], prefixes: Sequence[KeyValues]) -> Tensor:
        width = self.tensors.shape(f"{self.paths['state_proj']}.weight")[1]
        states = self.on_device(padded(np.stack([sample["state"] for sample in samples]), width))
        rows = self.state_proj(states).to(self.dtype).split(1)
        return super().denoise(samples, list(zip(prefixes, rows, strict=True)))

    def velocity(
        self, prefixes: Sequence[tuple[KeyValues, Tensor]], noisy: Tensor, time: float
    ) -> Tensor:
        """The state's row comes first. It sees the prefix, and not the actions."""
        steps = []
        for (prefix, state), rows in zip(prefixes, self.action_rows(noisy, time), strict=True):
            step = following(prefix, torch.cat([state, rows]), causal=True)
            assert step.allowed is not None
            step.allowed[1:] = True
            steps.append(step)
        return torch.as_tensor(self.action_out_proj(torch.stack(self.expert(steps))[:, 1:].float()))
