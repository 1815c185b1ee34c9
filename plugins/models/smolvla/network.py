"""SmolVLA's weights at work: the prefix's embeddings, its Llama, and the action expert."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from calib.base.errors import CalibError
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.decoder import Attention, Batch, Decoder, KeyValues, following, llama_config, merged
from calib.nn.flow import FlowNetwork, TimeEmbedding
from calib.nn.letterbox import letterbox
from calib.nn.network import Embedded, by_sample
from calib.nn.smol_vision import mount_smol_vision, smol_image_rows
from calib.processing.robot import padded

if TYPE_CHECKING:
    from calib.plugins.models.smolvla import SmolVLA

_EXPERT = "model.vlm_with_expert.lm_expert"
_MARKS = ("<fake_token_around_image>", "<global-img>", "<fake_token_around_image>")
_ROTARY_BASE = 10_000.0  # Fixed in SmolVLA's code, whatever its backbone's configuration says.


class SmolVLANetwork(FlowNetwork):
    state_proj: nn.Linear
    expert: Decoder
    action_out_proj: nn.Linear

    def __init__(self, model: "SmolVLA", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._config, self._vocabulary = model.config, model.vocabulary
        self._scale = math.sqrt(model.width)
        if use != "replay":
            mount_smol_vision(self, f"{model.vlm}model.", model.backbone)
            self.mount_projections("model.", "state_proj")
        if use != "embed":
            self._mount_decoders(model.backbone["text_config"])
        self.mount_table()

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        width, height = self._config["resize_imgs_with_padding"]
        pictures = (picture for inputs in batch for picture in inputs.pictures)
        pixels = [letterbox(p, height, width, self.device, centred=False) for p in pictures]
        images = smol_image_rows(self, torch.stack(pixels))
        embedded: list[Embedded] = []
        for sample, own in by_sample(images * images.new_tensor(self._scale), batch):
            state = self.on_device(padded(sample["state"], self._config["max_state_dim"]))
            others = {Segment.IMAGE: own, Segment.STATE: self.state_proj(state)}
            embedded.append({"inputs_embeds": self.assemble(sample, others)})
        return embedded

    def token_rows(self, sample: Sample) -> Tensor:
        """The task is scaled, and the marks around images are not."""
        task = self.look_up(sample["input_ids"]) * self._scale
        images = (np.count_nonzero(self.is_token(sample)) - len(task)) // len(_MARKS)
        ids = [self._vocabulary.id_of(mark) for mark in _MARKS * int(images)]
        return torch.cat([self.look_up(np.array(ids)), task]) if ids else task

    def velocity(self, prefixes: Sequence[KeyValues], noisy: Tensor, time: float) -> Tensor:
        pairs = zip(prefixes, self.action_rows(noisy, time), strict=True)
        final = self.expert([following(prefix, rows, causal=True) for prefix, rows in pairs])
        return torch.as_tensor(self.action_out_proj(torch.stack(final).float()))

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
        self.steps, self.time = policy["num_steps"], TimeEmbedding(narrow.hidden_size, policy)


class CrossAttention(Attention):
    """Sees only the prefix, through projections of the language model's keys and values."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        width = stock.k_proj.out_features
        self.k_proj, self.v_proj = (
            nn.Linear(width, width, stock.k_proj.bias is not None) for _ in "kv"
        )

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        from_zero = [one.positions - one.positions[0] for one in batch.sequences]
        queries = batch.rotated(self.heads(self.q_proj(x)), from_zero).split(batch.lengths, 2)
        keys, values = zip(*(one.earlier[self.layer_idx] for one in batch.sequences), strict=True)
        projected = (
            self.heads(project(merged(torch.cat(heads, 2)))).split([k.shape[2] for k in keys], 2)
            for project, heads in ((self.k_proj, keys), (self.v_proj, values))
        )
        return self.attend(queries, list(zip(*projected, strict=True)), [None] * len(keys))
