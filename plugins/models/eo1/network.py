"""EO-1's network, whose one decoder reads the prompt and then denoises the action tokens."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor, nn
from transformers import Qwen2_5_VLTextConfig, Qwen2_5_VLVisionConfig
from transformers.activations import ACT2FN
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.building import settings_of
from calib.nn.decoder import Decoder, causal_after, kv_cache
from calib.nn.flow import FlowNetwork, TimeEmbedding, at_step, padded
from calib.nn.network import SIGNAL_ROWS, Stage, last_rows
from calib.nn.qwen_vision import QwenTower
from calib.nn.tensors import Tensors, places_of, take

if TYPE_CHECKING:
    from calib.plugins.models.eo1 import EO1


class EO1Network(FlowNetwork):
    def __init__(self, model: "EO1", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._widths, root, config = model.padded_widths, model.root, model.config
        self.time = TimeEmbedding(model.width, config, in_float64=not model.is_native)
        if use != "replay":
            vision = Qwen2_5_VLVisionConfig(**settings_of(model.vision_config))
            stock = qwen.Qwen2_5_VisionTransformerPretrainedModel(vision)
            self.mount("tower", model.visual, QwenTower(stock))
            self.mount_projections(root, "state_proj")
        self.mount_projections(root, "action_in_proj", "action_time_mlp_in", "action_time_mlp_out")
        if use != "embed":
            text = Qwen2_5_VLTextConfig(**settings_of(model.text_config))
            self.mount("language", self.tensors.language, Decoder("qwen2", text))
            layers: list[nn.Module] = []
            for _ in range(config.get("num_action_layers", 2) - 1):
                layers += [
                    nn.Linear(model.width, model.width),
                    ACT2FN[config.get("action_act", "linear")],
                ]
            out = nn.Sequential(*layers, nn.Linear(model.width, config["max_action_dim"]))
            self.mount("action_out_proj", f"{root}action_out_proj", out, float32=True)
        if use == "replay":
            self.mount_lm_head()
        self.mount_table()

    def embed(self, inputs: Tensors) -> Tensors:
        """A video has no state and no action tokens. With no recorded actions, the action tokens
        are those of the flow's first step."""
        others = {Segment.IMAGE: self.tower(inputs)}
        if "state" in inputs:
            noisy = inputs["noise"]
            time = inputs.get("flow_time", noisy.new_ones(1))
            if "actions" in inputs:
                share = time[:, None, None]
                noisy = share * noisy + (1 - share) * padded(inputs["actions"], self._widths[1])
            state = padded(inputs["state"], self._widths[0])
            others[Segment.STATE] = self.embed_state(self.state_proj, state)
            others[Segment.ACTION] = self.embed_actions(noisy, self.time(time))
        return {"inputs_embeds": self.assemble(inputs, others)}

    def prefill(self, inputs: Tensors) -> Tensors:
        if "state" not in inputs:  # A video is answered in text.
            hidden = self.read(inputs)["hidden"]
            logits = {"logits": self.lm_head(hidden[:, -1:])} if self.use == "replay" else {}
            return {"hidden": hidden, **logits}
        chunk, is_action = inputs["noise"].shape[1], inputs["segments"] == Segment.ACTION
        # The steps read only what precedes the action tokens. A replay also compares those.
        end = None if self.use == "replay" else -chunk
        read = self.read(inputs, cache=True, end=end)
        positions = take(inputs["position_ids"].mT, places_of(is_action, chunk)).mT
        return {
            **(read if self.use == "replay" else kv_cache(read)),
            **self.language.rotation(positions, self.dtype),
            "mask": causal_after(is_action[:, :end].cumsum(1) == 0, chunk),
            "time": self.time(inputs["times"]),
        }

    def step(self, context: Tensors) -> Tensors:
        x = self.embed_actions(context["actions"], at_step(context, "time"))
        return {"velocity": self.action_out_proj(self.language(x, context)["hidden"].float())}

    def segments_of(
        self, layer: str, x: Tensor, stage: Stage, segments: Tensor
    ) -> Tensor | Segment | None:
        if self.lies_in(layer, "action_in_proj", "action_time_mlp_in", "action_time_mlp_out"):
            return Segment.ACTION
        return super().segments_of(layer, x, stage, segments)

    def compared_tokens(self, sample: Sample) -> tuple[Sequence[int], Sequence[int]]:
        end = len(sample["segments"])
        actions = np.flatnonzero(sample["segments"] == Segment.ACTION).tolist()
        return actions or [end - 1], last_rows(SIGNAL_ROWS, actions[0] if actions else end)
