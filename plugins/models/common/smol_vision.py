"""SmolVLM's vision tower and connector, which SmolVLA shares."""

from collections.abc import Mapping
from typing import Any

import torch
from transformers import Idefics3Config
from transformers.models.idefics3 import modeling_idefics3 as idefics3

from calib.plugins.models.common.weights import Weights, load_module, settings_of


class SmolVision:
    def __init__(self, config: Mapping[str, Any], weights: Weights) -> None:
        vision = settings_of(config["vision_config"])
        text = {"hidden_size": config["text_config"]["hidden_size"], "num_attention_heads": 1}
        whole: Any = Idefics3Config(
            vision_config=vision,
            text_config=text,
            scale_factor=config["scale_factor"],
        )
        whole.vision_config._attn_implementation = "sdpa"
        self._dtype = weights.runtime.torch_dtype
        self._tower = load_module(
            lambda: idefics3.Idefics3VisionTransformer(whole.vision_config),
            weights.under("vision_model."),
        )
        self._connector = load_module(
            lambda: idefics3.Idefics3Connector(whole), weights.under("connector.")
        )

    def __call__(self, pixels: torch.Tensor) -> torch.Tensor:
        """[images, 3, side, side] to [images, rows, width]."""
        rows: torch.Tensor = self._connector(self._tower(pixels.to(self._dtype)).last_hidden_state)
        return rows
