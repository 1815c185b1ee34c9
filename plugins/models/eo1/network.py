"""EO-1's weights at work: the sequence's embeddings, and the denoising loop through its decoder."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Qwen2_5_VLTextConfig, Qwen2_5_VLVisionConfig
from transformers.activations import ACT2FN
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.contracts.tensor_index import Use
from calib.nn.building import settings_of
from calib.nn.decoder import Decoder, KeyValues, Rows, following
from calib.nn.flow import FlowNetwork, TimeEmbedding
from calib.nn.network import SIGNAL_ROWS, Embedded, last_rows
from calib.nn.qwen_vision import image_rows, patches, run_tower
from calib.processing.robot import padded

if TYPE_CHECKING:
    from calib.plugins.models.eo1 import EO1


class EO1Network(FlowNetwork):
    tower: nn.Module
    state_proj: nn.Linear
    action_out_proj: nn.Sequential

    def __init__(self, model: "EO1", use: Use) -> None:
        super().__init__(model.tensors, use)
        self._model, root, config = model, model.root, model.config
        self.steps = config["num_denoise_steps"]
        self.time = TimeEmbedding(model.width, config, in_float64=not model.is_native)
        if use != "replay":
            vision = Qwen2_5_VLVisionConfig(**settings_of(model.vision_config))
            self.mount("tower", model.visual, qwen.Qwen2_5_VisionTransformerPretrainedModel(vision))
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

    def embed(self, batch: Sequence[Inputs]) -> list[Embedded]:
        images = run_tower(self, list(map(self._patches, batch))).pooler_output
        return [
            {
                "inputs_embeds": self.assemble(
                    inputs.sample, {Segment.IMAGE: own} | self._robot_rows(inputs.sample)
                )
            }
            for inputs, own in zip(batch, images.split(image_rows(batch)), strict=True)
        ]

    def read_out(self, samples: Sequence[Sample], sequences: Sequence[Rows]) -> list[Prediction]:
        """A sample that has no action rows is a video, and is answered in tokens."""
        places = [np.flatnonzero(s["segments"] == Segment.ACTION).tolist() for s in samples]
        acting = [
            (s, one, rows) for s, one, rows in zip(samples, sequences, places, strict=True) if rows
        ]
        prefixes = [(one.before(rows[0]), one.positions[:, rows]) for _, one, rows in acting]
        chunks = iter(self.denoise([sample for sample, *_ in acting], prefixes) if acting else ())
        predictions = []
        for one, rows in zip(sequences, places, strict=True):
            end = len(one.hidden)
            signal = last_rows(SIGNAL_ROWS, rows[0] if rows else end)
            answer = (
                {"actions": next(chunks)} if rows else {"logits": self.lm_head(one.hidden[-1:])}
            )
            predictions.append(Prediction(one.hidden, rows or [end - 1], signal, **answer))
        return predictions

    def velocity(
        self, prefixes: Sequence[tuple[KeyValues, Tensor]], noisy: Tensor, time: float
    ) -> Tensor:
        pairs = zip(prefixes, self.action_rows(noisy, time), strict=True)
        steps = [following(prefix, x, causal=True, positions=at) for (prefix, at), x in pairs]
        return torch.as_tensor(self.action_out_proj(torch.stack(self.language(steps)).float()))

    def _patches(self, inputs: Inputs) -> tuple[Tensor, np.ndarray]:
        model, sample = self._model, inputs.sample
        if (grids := sample.get("video_grid_thw")) is not None:
            return patches(inputs.pictures, grids, model.videos), grids
        grids, with_pillow = (
            sample["image_grid_thw"],
            model.options.layout == "training" or not model.is_native,
        )
        return patches(inputs.pictures, grids, model.images, with_pillow), grids

    def _robot_rows(self, sample: Sample) -> dict[Segment, Tensor]:
        """With no recorded actions, the action rows are those of the first denoising step."""
        if "state" not in sample:
            return {}
        state_width, action_width = self._model.padded_widths
        noisy, time = sample["noise"], sample.get("flow_time", np.float32(1))
        if "actions" in sample:
            noisy = time * noisy + (1 - time) * padded(sample["actions"], action_width)
        return {
            Segment.STATE: self.state_proj(self.on_device(padded(sample["state"], state_width))),
            Segment.ACTION: self.action_rows(self.on_device(noisy), float(time)),
        }
