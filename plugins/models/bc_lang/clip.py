"""CLIP's text encoder, from a checkpoint in transformers' or OpenCLIP's layout."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from transformers import CLIPTextConfig, CLIPTextModel

from calib.base.errors import CalibError
from calib.files.arrays import Array, index_safetensors
from calib.files.cache import Recent
from calib.files.checkpoint import Checkpoint
from calib.nn.building import settings_of, without_weights
from calib.nn.tensors import to_numpy, to_torch
from calib.policy.weights import Read, fill

_OPEN_CLIP_WEIGHTS = "open_clip_model.safetensors"
_OPEN_CLIP_NAMES = {
    "embeddings.token_embedding": "token_embedding",
    "embeddings.position_embedding.weight": "positional_embedding",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "fc1": "c_fc",
    "fc2": "c_proj",
}


class TextEncoder:
    """Gives the projected state of the end-of-text token, in float32."""

    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any], device: str) -> None:
        self._device, self._recent = device, Recent[Array](16)
        if "model_cfg" in config:
            settings = _open_clip_settings(config["model_cfg"])
            tensors = _open_clip_tensors(checkpoint, device)
            self._projection = tensors("text_projection")
        else:
            settings = settings_of(config.get("text_config") or config)
            tensors = partial(_transformers_tensor, checkpoint, device)
            self._projection = tensors("text_projection.weight").T
        with without_weights():
            self._model = CLIPTextModel(CLIPTextConfig(**settings))
        fill(self._model, lambda name: tensors(name.removeprefix("text_model.")))
        self._model.to(device).eval()

    def __call__(self, ids: Array) -> Array:
        def encode() -> Array:
            hidden = self._model(to_torch(ids[None], self._device)).last_hidden_state
            return to_numpy(hidden[0, -1] @ self._projection)

        return self._recent.get(ids.tobytes(), encode)


def _transformers_tensor(checkpoint: Checkpoint, device: str, name: str) -> torch.Tensor:
    stored = checkpoint.tensor(checkpoint.first_of(name, f"text_model.{name}"))
    return to_torch(stored.read()).to(device, torch.float32)


def _open_clip_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    text = config["text_cfg"]
    return {
        "vocab_size": text["vocab_size"],
        "hidden_size": text["width"],
        "intermediate_size": int(text["width"] * text.get("mlp_ratio", 4)),
        "num_hidden_layers": text["layers"],
        "num_attention_heads": text["heads"],
        "max_position_embeddings": text["context_length"],
        "hidden_act": "quick_gelu" if config.get("quick_gelu") else "gelu",
        "bos_token_id": text["vocab_size"] - 2,
        "eos_token_id": text["vocab_size"] - 1,
    }


def _open_clip_tensors(checkpoint: Checkpoint, device: str) -> Read:
    """Looks tensors up by transformers' names. OpenCLIP joins the query, key and value."""
    stored = index_safetensors(checkpoint.path(_OPEN_CLIP_WEIGHTS))

    def tensor(name: str) -> torch.Tensor:
        for ours, theirs in _OPEN_CLIP_NAMES.items():
            name = name.replace(ours, theirs)
        third = re.fullmatch(r"(.*)\.([qkv])_proj\.(\w+)", name)
        name = f"{third[1]}.in_proj_{third[3]}" if third else name
        if name not in stored:
            raise CalibError(f"{checkpoint.label} lacks the tensor {name}. Use a complete CLIP.")
        value = to_torch(stored[name].read()).to(device, torch.float32)
        return value.chunk(3)["qkv".index(third[2])] if third else value

    return tensor
