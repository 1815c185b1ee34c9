"""pi0.5's weights at work. No file gives its sizes, so they come from the tensors' shapes."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch.nn import functional
from transformers import GemmaConfig, SiglipVisionConfig, SiglipVisionModel

from calib.base.runtime import Runtime
from calib.contracts.language_model import Prediction
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.decoder import Decoder, DecoderFiles, KeyValues, Pass
from calib.plugins.models.common.expert import ExpertLayers, sample_actions
from calib.plugins.models.common.flow import TimeEmbedding
from calib.plugins.models.common.letterbox import letterbox
from calib.plugins.models.common.weights import Weights, linear, load_module, to_numpy
from calib.plugins.models.pi05 import PATCH, Pi05

_VISION_HEADS, _HEADS, _KEY_VALUE_HEADS = 16, 8, 1
_EPS = 1e-6


def _layer_count(checkpoint: Checkpoint, prefix: str) -> int:
    names = (name.removeprefix(prefix) for name in checkpoint.weight_map if name.startswith(prefix))
    return 1 + max((int(name.split(".")[0]) for name in names), default=0)


class Pi05Embedder:
    def __init__(self, model: Pi05, runtime: Runtime) -> None:
        checkpoint, self._runtime, self._scale = model.checkpoint, runtime, math.sqrt(model.width)
        weights = Weights(checkpoint, runtime, model.paligemma)
        # Upstream copies the head onto the token table when it loads, so the head comes first.
        table = (
            "lm_head.weight"
            if "lm_head.weight" in weights
            else "model.language_model.embed_tokens.weight"
        )
        self._table = weights.table(table)
        self._size = model.config["image_resolution"]
        self._fill = -1.0 if model.options.prompt_style == "lerobot_0_4" else 0.0
        # Upstream keeps the tower and the projector in float32 even when the rest is bfloat16.
        self._projector = linear(weights.in_float32(), "model.multi_modal_projector.linear")
        tower = weights.in_float32().under("model.vision_tower.")
        tower = tower if "post_layernorm.weight" in tower else tower.under("vision_model.")
        inner, width = checkpoint.tensor(f"{tower.prefix}encoder.layers.0.mlp.fc1.weight").shape
        config = SiglipVisionConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=_layer_count(checkpoint, f"{tower.prefix}encoder.layers."),
            num_attention_heads=_VISION_HEADS,
            image_size=self._size[0],
            patch_size=PATCH,
        )
        config.vision_use_head = False
        self._tower = load_module(lambda: SiglipVisionModel(config), tower)

    def __call__(self, batch: Sequence[Inputs]) -> list[Sample]:
        height, width = self._size
        pixels = [
            letterbox(picture, height, width, self._runtime.device, centred=True, fill=self._fill)
            for inputs in batch
            for picture in inputs.pictures
        ]
        images = self._projector(self._tower(torch.stack(pixels)).last_hidden_state)
        samples = []
        for inputs, own in zip(batch, images.split([len(i.pictures) for i in batch]), strict=True):
            text = self._table(inputs.sample["input_ids"])
            rows = torch.cat(
                [own.flatten(0, 1).to(text.dtype), text * text.new_tensor(self._scale)]
            )
            samples.append({"inputs_embeds": to_numpy(rows)})
        return samples


class Pi05Decoder(Decoder):
    keeps_cache = True

    def __init__(self, model: Pi05, device: str) -> None:
        checkpoint, prefix = model.checkpoint, f"{model.paligemma}model.language_model."
        inner, width = checkpoint.tensor(f"{prefix}layers.0.mlp.up_proj.weight").shape
        config = GemmaConfig(
            hidden_size=width,
            intermediate_size=inner,
            num_hidden_layers=_layer_count(checkpoint, f"{prefix}layers."),
            num_attention_heads=_HEADS,
            num_key_value_heads=_KEY_VALUE_HEADS,
            head_dim=checkpoint.tensor(f"{prefix}layers.0.self_attn.q_proj.weight").shape[0]
            // _HEADS,
            hidden_act="gelu_pytorch_tanh",
            rms_norm_eps=_EPS,
        )
        head = f"{model.paligemma}lm_head.weight"
        files = DecoderFiles(checkpoint, prefix, head, model.vocabulary.path)
        super().__init__("gemma", config, files, device)
        own = self.weights.under(model.root)
        self._expert = ExpertLayers(self, own.under("paligemma_with_expert.gemma_expert.model."))
        self._action_in, self._action_out, self._time_in, self._time_out = (
            linear(own, name)
            for name in ("action_in_proj", "action_out_proj", "time_mlp_in", "time_mlp_out")
        )
        self._time = TimeEmbedding(len(own("action_in_proj.bias")), model.config)
        self._steps = model.config["num_inference_steps"]

    def read_out(self, passes: Sequence[Pass]) -> list[Prediction]:
        return sample_actions(passes, self._steps, self._velocity)

    def _velocity(self, prefix: KeyValues, noisy: torch.Tensor, time: float) -> torch.Tensor:
        embedded = self._time(time).to(self.device)
        condition = functional.silu(self._time_out(functional.silu(self._time_in(embedded))))
        x, gelu = self._action_in(noisy), partial(functional.gelu, approximate="tanh")
        for layer in range(self.config.num_hidden_layers):
            normed, gate = self._norm(x, f"layers.{layer}.input_layernorm", condition)
            x = x + gate * self._expert.attend_with_prefix(layer, normed, prefix, causal=False)
            normed, gate = self._norm(x, f"layers.{layer}.post_attention_layernorm", condition)
            x = x + gate * self._expert.mlp(layer, normed, gelu)
        return self._action_out(self._norm(x, "norm", condition)[0])

    def _norm(
        self, x: torch.Tensor, name: str, condition: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows normed and modulated by the time, and the gate for what follows from them."""
        scale, shift, gate = linear(self._expert.tensor, f"{name}.dense")(condition).chunk(3)
        return functional.rms_norm(x, [x.shape[-1]], eps=_EPS) * (1 + scale) + shift, gate
