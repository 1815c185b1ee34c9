"""RynnValue's weights at work: embeddings with deepstack features, and the value heads."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from transformers import Qwen3VLTextConfig, Qwen3VLVisionConfig, Qwen3VLVisionModel
from transformers.activations import ACT2FN

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.plugins.models.common.decoder import Decoder, DecoderFiles, Pass
from calib.plugins.models.common.qwen_vision import patches
from calib.plugins.models.common.weights import (
    Weights,
    layer_norm,
    linear,
    load_module,
    settings_of,
    to_numpy,
    to_torch,
)
from calib.plugins.models.rynnvalue import RynnValue
from calib.plugins.models.rynnvalue.prompts import VALUE

_EPS = 1e-5


class RynnValueEmbedder:
    def __init__(self, model: RynnValue, runtime: Runtime) -> None:
        weights = Weights(model.checkpoint, runtime, "model.")
        self._images, self._device = model.prompter.images, runtime.device
        self._table = weights.table("language_model.embed_tokens.weight")
        config = Qwen3VLVisionConfig(**settings_of(model.config["vision_config"]))
        self._visual = load_module(lambda: Qwen3VLVisionModel(config), weights.under("visual."))

    def __call__(self, batch: Sequence[Inputs]) -> list[Sample]:
        return [self._embed(inputs) for inputs in batch]

    def _embed(self, inputs: Inputs) -> Sample:
        rows, grids = self._table(inputs.sample["input_ids"]), inputs.sample["image_grid_thw"]
        pixels = patches(inputs.pictures, grids, self._images).to(self._device, rows.dtype)
        images = self._visual(pixels, to_torch(grids, self._device))
        rows[inputs.sample["segments"] == Segment.IMAGE] = images.pooler_output
        deepstack = torch.stack(images.deepstack_features)
        return {"inputs_embeds": to_numpy(rows), "deepstack": to_numpy(deepstack)}


class ValueHead:
    """From a slot's hidden states, joined in order, to seconds."""

    def __init__(self, weights: Weights, head: Mapping[str, Any], bins: Mapping[str, Any]) -> None:
        self._tensors, self._head, self._bins = cache(weights), head, bins

    def __call__(self, slots: torch.Tensor) -> torch.Tensor:
        shares, bins = self._logits(slots).softmax(dim=-1), self._bins
        if bins.get("encoding") == "quantile":
            edges = slots.new_tensor(bins["bin_edges"])
            return shares @ ((edges[1:] + edges[:-1]) / 2)
        ends = slots.new_tensor([bins["min_value"], bins["max_value"]])
        is_symlog = bins["support_transform"] == "symlog"
        low, high = (ends.sign() * ends.abs().log1p() if is_symlog else ends).tolist()
        mean = shares @ torch.linspace(low, high, shares.shape[-1], device=slots.device)
        return mean.sign() * mean.abs().expm1() if is_symlog else mean

    def _logits(self, x: torch.Tensor) -> torch.Tensor:
        if self._head["head_type"] == "linear":
            return linear(self._tensors, "proj")(x)
        activation = ACT2FN[self._head.get("activation", "relu")]

        def normed(layer: str, norm: str, x: torch.Tensor) -> torch.Tensor:
            x = linear(self._tensors, f"proj.{layer}")(x)
            return layer_norm(self._tensors, f"proj.{norm}", _EPS)(x)

        x = activation(normed("input_layer", "input_norm", x))
        for block in (f"blocks.{index}" for index in range(self._head["depth"])):
            x = x + normed(
                f"{block}.fc2",
                f"{block}.ln2",
                activation(normed(f"{block}.fc1", f"{block}.ln1", x)),
            )
        return linear(self._tensors, "proj.final_layer")(x)


class RynnValueDecoder(Decoder):
    def __init__(self, model: RynnValue, device: str) -> None:
        config, vocabulary = model.config, model.prompter.vocabulary
        if (config.get("value_head_config") or {}).get("head_type") not in ("linear", "bro"):
            raise CalibError(
                f"{model.checkpoint.label} has no `linear` or `bro` value_head_config, and other "
                "readouts are not supported. Use a checkpoint with one of those."
            )
        files = DecoderFiles(
            model.checkpoint, "model.language_model.", "lm_head.weight", vocabulary.path
        )
        super().__init__(
            "qwen3", Qwen3VLTextConfig(**settings_of(config["text_config"])), files, device
        )
        self._value_id, self._policy = vocabulary.id_of(VALUE), config
        self.value_heads = [
            self._head(f"value_heads.{index}.", "value")
            for index in range(config.get("num_value_heads", 1))
        ]
        self._relative_head = self._head("relative_value_head.", "relative_value")

    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        return [self._predict(one.hidden, one.sample) for one in passes]

    def time_steps(self, hidden: torch.Tensor, sample: Sample) -> torch.Tensor:
        """The predicted seconds between each frame and the one shown before it."""
        rows = (sample["segments"] == Segment.VALUE) & (sample["input_ids"] != self._value_id)
        width = hidden.shape[1] * self._policy.get("relative_value_token_repeat", 1)
        return self._relative_head(hidden[rows].reshape(-1, width))

    def _predict(self, hidden: torch.Tensor, sample: Sample) -> Prediction:
        rows = np.flatnonzero(sample["input_ids"] == self._value_id).tolist()
        slots = hidden[rows].reshape(len(sample["image_grid_thw"]), -1)
        values = torch.stack([head(slots) for head in self.value_heads]).mean(dim=0)
        return Prediction(hidden, rows, rows[-len(rows) // len(slots) :], values=values)

    def _head(self, prefix: str, kind: str) -> ValueHead:
        settings = (
            self._policy.get(f"{kind}_{part}_config") or {} for part in ("head", "tokenizer")
        )
        return ValueHead(self.weights.under(prefix), *settings)
