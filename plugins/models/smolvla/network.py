"""SmolVLA's weights at work: the prefix's embeddings, its Llama, and the action expert."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.plugins.models.common.decoder import Decoder, DecoderFiles, KeyValues, Pass, llama_config
from calib.plugins.models.common.expert import ExpertLayers, sample_actions
from calib.plugins.models.common.flow import ActionRows
from calib.plugins.models.common.letterbox import letterbox
from calib.plugins.models.common.robot import padded
from calib.plugins.models.common.smol_vision import SmolVision
from calib.plugins.models.common.weights import Weights, linear, to_numpy, to_torch
from calib.plugins.models.smolvla import VLM, SmolVLA

_MARKS = ("<fake_token_around_image>", "<global-img>", "<fake_token_around_image>")
_ROTARY_BASE = 10_000.0  # Fixed in SmolVLA's code, whatever its backbone's configuration says.


class SmolVLAEmbedder:
    def __init__(self, model: SmolVLA, runtime: Runtime) -> None:
        weights = Weights(model.checkpoint, runtime)
        self._model, self._device, self._scale = model, runtime.device, math.sqrt(model.width)
        self._table = weights.table(f"{VLM}text_model.embed_tokens.weight")
        self._state = linear(weights.in_float32(), "model.state_proj")
        self._vision = SmolVision(model.backbone, weights.under(VLM))

    def __call__(self, batch: Sequence[Inputs]) -> list[Sample]:
        width, height = self._model.config["resize_imgs_with_padding"]
        pictures = (picture for inputs in batch for picture in inputs.pictures)
        pixels = [letterbox(p, height, width, self._device, centred=False) for p in pictures]
        images = self._vision(torch.stack(pixels)).split([len(inputs.pictures) for inputs in batch])
        pairs = zip(batch, images, strict=True)
        return [
            {"inputs_embeds": to_numpy(self._rows(inputs.sample, own))} for inputs, own in pairs
        ]

    def _rows(self, sample: Sample, images: torch.Tensor) -> torch.Tensor:
        """Images and task are scaled; the marks around images, and the state, are not."""
        segments, text = sample["segments"], self._table(sample["input_ids"]) * self._scale
        if marks := (np.count_nonzero(segments == Segment.TEXT) - len(text)) // len(_MARKS):
            ids = np.array([self._model.vocabulary.id_of(mark) for mark in _MARKS] * int(marks))
            text = torch.cat([self._table(ids), text])
        state = to_torch(padded(sample["state"], self._model.config["max_state_dim"]), self._device)
        rows = images.new_empty(len(segments), images.shape[-1])
        rows[segments == Segment.IMAGE] = images.flatten(0, 1) * images.new_tensor(self._scale)
        rows[segments == Segment.TEXT] = text
        rows[-1] = self._state(state)
        return rows


class SmolVLADecoder(Decoder):
    keeps_cache = True

    def __init__(self, model: SmolVLA, device: str) -> None:
        self._policy, text = model.config, model.backbone["text_config"]
        asked = self._policy["num_vlm_layers"]
        layers = asked if asked > 0 else text["num_hidden_layers"]
        if 0 < self._policy.get("num_expert_layers", -1) != layers:
            raise CalibError(
                "An expert with fewer layers than the language model (num_expert_layers) is not "
                "supported. Use a checkpoint with equally many."
            )
        config = llama_config(text, num_hidden_layers=layers, rope_theta=_ROTARY_BASE)
        names = (f"{VLM}text_model.", "model.vlm_with_expert.vlm.lm_head.weight")
        files = DecoderFiles(model.checkpoint, *names, model.vocabulary.path)
        super().__init__("llama", config, files, device)
        self._expert = ExpertLayers(self, self.weights.under("model.vlm_with_expert.lm_expert."))
        self._action_rows = ActionRows(self.weights.under("model."), self._policy)
        self._action_out = linear(self.weights, "model.action_out_proj")

    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        return sample_actions(passes, self._policy["num_steps"], self._velocity)

    def _velocity(self, prefix: KeyValues, noisy: torch.Tensor, time: float) -> torch.Tensor:
        x = self._action_rows(noisy, time)
        for layer in range(self.config.num_hidden_layers):
            x = x + self._attend(layer, self._norm(x, f"layers.{layer}.input_layernorm"), prefix)
            normed = self._norm(x, f"layers.{layer}.post_attention_layernorm")
            x = x + self._expert.mlp(layer, normed, functional.silu)
        return self._action_out(self._norm(x, "norm"))

    def _attend(self, layer: int, rows: torch.Tensor, prefix: KeyValues) -> torch.Tensor:
        expert, every = self._expert, self._policy.get("self_attn_every_n_layers", 2)
        if "cross" not in self._policy["attention_mode"] or (every > 0 and layer % every == 0):
            return expert.attend_with_prefix(layer, rows, prefix, causal=True)
        keys, values = (
            expert.project(layer, name, heads[0].transpose(0, 1).flatten(1))
            for name, heads in zip("kv", prefix.layers[layer], strict=True)
        )
        return expert.attend(
            layer, expert.rotated(expert.project(layer, "q", rows), 0), keys, values
        )

    def _norm(self, x: torch.Tensor, name: str) -> torch.Tensor:
        weight = self._expert.tensor(f"{name}.weight")
        return functional.rms_norm(x, list(weight.shape), weight, self.config.rms_norm_eps)
