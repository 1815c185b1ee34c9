"""pi0's network. No file gives its sizes, so they come from the tensors' shapes."""

import math
from typing import TYPE_CHECKING

from torch import Tensor
from transformers import GemmaConfig, SiglipVisionConfig, SiglipVisionModel

from calib.contracts.sample import Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Decoder, kv_cache
from calib.nn.flow import FlowNetwork, TimeEmbedding, padded
from calib.nn.network import Stage
from calib.nn.tensors import Tensors, spread
from calib.plugins.models.pi0.processor import PATCH

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0

_VISION_HEADS, _HEADS, _KEY_VALUE_HEADS = 16, 8, 1
EPS = 1e-6


class PaliGemmaNetwork(FlowNetwork):
    """All that pi0 and pi0.5 share. They differ in how the expert gets the time and the state."""

    expert_inputs: tuple[str, ...]
    """The names of the projections that make the expert's input."""

    def __init__(self, model: "Pi0", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._size, self._state_width = (
            model.config["image_resolution"],
            model.config["max_state_dim"],
        )
        if use != "replay":
            self._mount_vision(f"{model.paligemma}model.")
        if use != "embed":
            language = Decoder("gemma", self._gemma(self.tensors.language), use != "replay")
            self.mount("language", self.tensors.language, language)
            self._mount_expert(model)
        self.mount_table()

    def embed(self, inputs: Tensors) -> Tensors:
        images = self.projector(self.tower(inputs["pixels"].flatten(0, 1)).last_hidden_state)
        return {"inputs_embeds": self.assemble(inputs, {Segment.IMAGE: images})}

    def text_embeddings(self, inputs: Tensors) -> Tensor:
        x = self.look_up(inputs["input_ids"])
        scaled = x * x.new_tensor(math.sqrt(x.shape[2]))
        return spread(scaled, self.is_token(inputs["segments"]))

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

    def prefill(self, inputs: Tensors) -> Tensors:
        """The state's token does not see the actions, so it passes the expert once, here."""
        context, expert = self.prefix(inputs), self.expert
        state = self.state_proj(padded(inputs["state"][:, None], self._state_width)).to(self.dtype)
        positions = self.positions_after(inputs, 1 + inputs["noise"].shape[1])
        read = expert(state, context | expert.rotation(positions[:, :1], self.dtype), cache=True)
        rotation = expert.rotation(positions[:, 1:], self.dtype)
        return context | kv_cache(read) | rotation | {"time": self.time(inputs["times"])}

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if self.lies_in(layer, "expert") and stage == "prefill":
            return Segment.STATE
        return super().segments_of(layer, x, stage, segments)
