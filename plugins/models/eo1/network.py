"""EO-1's weights at work: the sequence's embeddings, and the denoising loop through its decoder."""

from collections.abc import Sequence

import numpy as np
import torch
from transformers import Qwen2_5_VLTextConfig, Qwen2_5_VLVisionConfig
from transformers.activations import ACT2FN
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl as qwen

from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.plugins.models.common import decoder
from calib.plugins.models.common.decoder import Decoder, DecoderFiles, KeyValues, Pass, last_rows
from calib.plugins.models.common.flow import ActionRows, flow_times, in_real_units
from calib.plugins.models.common.qwen_vision import patches
from calib.plugins.models.common.robot import padded
from calib.plugins.models.common.weights import (
    Weights,
    linear,
    load_module,
    settings_of,
    to_numpy,
    to_torch,
)
from calib.plugins.models.eo1.files import EO1Files


class EO1Embedder:
    def __init__(self, files: EO1Files, runtime: Runtime, training: bool) -> None:
        self._files, self._runtime = files, runtime
        self._with_pillow = training or not files.is_native
        weights = Weights(files.checkpoint, runtime)
        heads = weights.in_float32().under(files.heads)  # Upstream keeps these in float32.
        self._table, self._state = weights.table(files.table), linear(heads, "state_proj")
        self._action_rows = ActionRows(heads, files.config, in_float64=not files.is_native)
        config = Qwen2_5_VLVisionConfig(**settings_of(files.vision_config))
        self._visual = load_module(
            lambda: qwen.Qwen2_5_VisionTransformerPretrainedModel(config),
            weights.under(files.visual),
        )

    def __call__(self, batch: Sequence[Inputs]) -> list[Sample]:
        return [{"inputs_embeds": to_numpy(self._rows(inputs))} for inputs in batch]

    def _rows(self, inputs: Inputs) -> torch.Tensor:
        sample, files, device = inputs.sample, self._files, self._runtime.device
        rows, segments = self._table(sample["input_ids"]), sample["segments"]
        if "video_grid_thw" in sample:
            grids = sample["video_grid_thw"]
            pixels = patches(inputs.pictures, grids, files.videos)
        else:
            grids = sample["image_grid_thw"]
            pixels = patches(inputs.pictures, grids, files.images, self._with_pillow)
            state = to_torch(padded(sample["state"], files.state_width), device)
            time, clean = sample["flow_time"], padded(sample["actions"], files.action_width)
            noisy = to_torch(time * sample["noise"] + (1 - time) * clean, device)
            rows[segments == Segment.STATE] = self._state(state).to(rows.dtype)
            rows[segments == Segment.ACTION] = self._action_rows(noisy, float(time)).to(rows.dtype)
        images = self._visual(pixels.to(device, rows.dtype), to_torch(grids, device))
        rows[segments == Segment.IMAGE] = images.pooler_output
        return rows


class EO1Decoder(Decoder):
    keeps_cache = True

    def __init__(self, files: EO1Files, device: str) -> None:
        config = Qwen2_5_VLTextConfig(**settings_of(files.text_config))
        names = (files.language_model, files.head, files.vocabulary.path)
        super().__init__("qwen2", config, DecoderFiles(files.checkpoint, *names), device)
        heads, self._steps = self.weights.under(files.heads), files.denoise_steps
        self._action_rows = ActionRows(heads, files.config, in_float64=not files.is_native)
        layers = range(files.config.get("num_action_layers", 2))
        self._out = [linear(heads, f"action_out_proj.{2 * layer}") for layer in layers]
        self._activation = ACT2FN[files.config.get("action_act", "linear")]

    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        actions = iter(self._denoise([one for one in passes if "noise" in one.sample]))
        predictions = []
        for one in passes:
            rows, end = _action_rows(one.sample), len(one.hidden)
            signal = last_rows(decoder.SIGNAL_ROWS, rows[0] if rows else end)
            if rows:
                output = in_real_units(next(actions), one.sample)
                predictions.append(Prediction(one.hidden, rows, signal, actions=output))
            else:
                (logits,) = self.logits([one.hidden[-1:]])
                predictions.append(Prediction(one.hidden, [end - 1], signal, logits))
        return predictions

    def velocity(self, hidden: torch.Tensor) -> torch.Tensor:
        for layer in self._out[:-1]:
            hidden = self._activation(layer(hidden))
        return self._out[-1](hidden)

    def _denoise(self, passes: Sequence[Pass]) -> list[torch.Tensor]:
        """All samples take each step together, because each step reads every layer."""
        noisy = [torch.tensor(one.sample["noise"], device=self.device) for one in passes]
        prefixes = [_before_actions(one) for one in passes]
        for time in flow_times(self._steps) if passes else ():
            steps = [
                Pass(self._action_rows(x, time), following, KeyValues(prefix))
                for x, (following, prefix) in zip(noisy, prefixes, strict=True)
            ]
            self.run(steps)
            moved = zip(noisy, steps, strict=True)
            noisy = [x - self.velocity(step.hidden) / self._steps for x, step in moved]
        return noisy


def _action_rows(sample: Sample) -> list[int]:
    return [int(row) for row in np.flatnonzero(sample["segments"] == Segment.ACTION)]


def _before_actions(one: Pass) -> tuple[Sample, KeyValues]:
    """How the action rows continue the prefix, and the prefix's keys and values."""
    rows, prefix = _action_rows(one.sample), KeyValues()
    assert one.cache is not None
    for layer, (keys, values) in one.cache.layers.items():
        prefix.update(keys[:, :, : rows[0]], values[:, :, : rows[0]], layer)
    return decoder.continuation(one.sample["position_ids"][:, rows], rows[0]), prefix
