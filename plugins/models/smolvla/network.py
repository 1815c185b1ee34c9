"""SmolVLA's network: the prefix's embeddings, its Llama, and the action expert."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.sample import Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Attention, Decoder, causal_after, llama_config, merged, rotated
from calib.nn.flow import FlowNetwork, TimeEmbedding, padded
from calib.nn.network import Stage
from calib.nn.smol_vision import embed_smol_images, mount_smol_vision
from calib.nn.tensors import Tensors, spread

if TYPE_CHECKING:
    from calib.plugins.models.smolvla import SmolVLA

_EXPERT = "model.vlm_with_expert.lm_expert"
_MARKS = ("<fake_token_around_image>", "<global-img>", "<fake_token_around_image>")
_ROTARY_BASE = 10_000.0  # Fixed in SmolVLA's code, whatever its backbone's configuration says.


class SmolVLANetwork(FlowNetwork):
    def __init__(self, model: "SmolVLA", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._config, self._scale = model.config, math.sqrt(model.width)
        has_marks = model.config.get("add_image_special_tokens")
        marks = [model.vocabulary.id_of(mark) for mark in _MARKS if has_marks]
        self.register_buffer("marks", torch.tensor(marks, dtype=torch.int64), persistent=False)
        if use != "replay":
            mount_smol_vision(self, f"{model.vlm}model.", model.backbone)
            self.mount_projections("model.", "state_proj")
        if use != "embed":
            self._mount_decoders(model.backbone["text_config"])
        self.mount_table()

    def embed(self, inputs: Tensors) -> Tensors:
        images = embed_smol_images(self, inputs["pixels"])
        state = padded(inputs["state"], self._config["max_state_dim"])
        state = self.embed_state(self.state_proj, state)
        others = {Segment.IMAGE: images * images.new_tensor(self._scale), Segment.STATE: state}
        return {"inputs_embeds": self.assemble(inputs, others)}

    def text_embeddings(self, inputs: Tensors) -> Tensor:
        """The task's tokens come last, and are scaled. The marks around the images are not."""
        is_text, task = self.is_token(inputs["segments"]), self.look_up(inputs["input_ids"])
        place = is_text.cumsum(1) - 1
        is_task = is_text & (place >= is_text.sum(1, keepdim=True) - task.shape[1])
        x = spread(task * self._scale, is_task)
        if not len(self.marks):
            return x
        return x.where(is_task[..., None], self.look_up(self.marks)[place % len(_MARKS)])

    def prefill(self, inputs: Tensors) -> Tensors:
        context, chunk = self.prefix(inputs), inputs["noise"].shape[1]
        for attention in (layer.self_attn for layer in self.expert.layers):
            context |= attention.project(context) if isinstance(attention, CrossAttention) else {}
        positions = self.positions_after(inputs, chunk)
        from_zero = self.expert.rotation(positions - positions[:, :1], self.dtype)
        return {
            **context,
            **self.expert.rotation(positions, self.dtype),
            **{f"cross_{name}": angles for name, angles in from_zero.items()},
            "mask": causal_after(torch.ones_like(inputs["inputs_embeds"][..., 0]).bool(), chunk),
            "time": self.time(inputs["times"]),
        }

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if self.lies_in(layer, "expert") and stage == "prefill":  # It projects the KV cache.
            return segments
        return super().segments_of(layer, x, stage, segments)

    def _mount_decoders(self, text: dict[str, Any]) -> None:
        policy, asked = self._config, self._config["num_vlm_layers"]
        layers = asked if asked > 0 else text["num_hidden_layers"]
        if 0 < policy.get("num_expert_layers", -1) != layers:
            raise CalibError(
                "An expert with fewer layers than the language model (num_expert_layers) is not "
                "supported. Use a checkpoint with equally many."
            )
        config = llama_config(text, num_hidden_layers=layers, rope_theta=_ROTARY_BASE)
        self.mount(
            "language", self.tensors.language, Decoder("llama", config, self.use != "replay")
        )
        self.mount_projections(
            "model.", "action_in_proj", "action_time_mlp_in", "action_time_mlp_out"
        )
        # Changed afterwards, as transformers refuses a width that the heads do not divide.
        narrow = llama_config(config.to_dict())
        narrow.intermediate_size, narrow.hidden_size = self.tensors.shape(
            f"{_EXPERT}.layers.0.mlp.up_proj.weight"
        )
        expert = self.mount("expert", _EXPERT, Decoder("llama", narrow))
        every = policy.get("self_attn_every_n_layers", 2)
        for index, layer in enumerate(expert.layers):
            if "cross" in policy["attention_mode"] and not (every > 0 and index % every == 0):
                layer.self_attn = CrossAttention(layer.self_attn)
        self.mount_projections("model.", "action_out_proj")
        self.time = TimeEmbedding(narrow.hidden_size, policy)


class CrossAttention(Attention):
    """Attends only to the prefix, through projections of the language model's keys and values."""

    called_apart = ("k_proj", "v_proj")

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        width = stock.k_proj.out_features
        self.k_proj, self.v_proj = (
            nn.Linear(width, width, stock.k_proj.bias is not None) for _ in "kv"
        )

    def project(self, cache: Tensors) -> dict[str, Tensor]:
        """This layer's part of the KV cache, as the expert reads it in every step."""
        pairs = zip(self.cache_names, (self.k_proj, self.v_proj), strict=True)
        return {name: self.heads(layer(merged(cache[name]))) for name, layer in pairs}

    def forward(self, x: Tensor, context: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        queries = rotated(self.heads(self.q_proj(x)), context["cross_cos"], context["cross_sin"])
        keys, values = (context[name] for name in self.cache_names)
        return self.attend(queries, keys, values, None), keys, values
