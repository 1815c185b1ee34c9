"""What an OpenVLA checkpoint folder holds, and which variants of it are refused."""

from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.text import Vocabulary

TABLE = "language_model.model.embed_tokens.weight"
_STATISTICS = "dataset_statistics.json"
_SUPPORTED = {
    "timm_model_ids": ["vit_large_patch14_reg4_dinov2.lvd142m", "vit_so400m_patch14_siglip_224"],
    "use_fused_vision_backbone": True,
    "image_sizes": [224, 224],
    "image_resize_strategy": "resize-naive",
    "n_action_bins": 256,
}
_REFUSED = {
    "vision_backbone": "FiLM checkpoint: its towers depend on the instruction",
    "noisy_action_projector": "diffusion checkpoint: its action rows hold noise",
}


class OpenVLAFiles:
    def __init__(self, location: str, revision: str | None) -> None:
        self.checkpoint = Checkpoint(location, revision)
        self.config = self.checkpoint.config("openvla", "openvla")
        for key, value in _SUPPORTED.items():
            if self.config.get(key, value) != value:
                raise CalibError(
                    f"{location} has {key}={self.config[key]}, and only {value} is supported. "
                    "Use a checkpoint derived from openvla-7b."
                )
        for module, what in _REFUSED.items():
            if name := self._module(module):
                raise CalibError(
                    f"{location} is a {what} ({name}). That is not supported, and embedding it as "
                    "a plain one would be wrong. Use an L1-regression checkpoint without FiLM."
                )
        self.proprio_projector = self._module("proprio_projector")
        self.action_head = self._module("action_head")
        self.vocabulary = Vocabulary(self.checkpoint)
        # The `means` and `stds` beside these differ in the third digit, and are not what runs.
        towers = self.checkpoint.json("preprocessor_config.json")["tvf_normalize_params"]
        self.pixel_mean, self.pixel_std = (
            np.array([tower[key] for tower in towers], np.float32) for key in ("mean", "std")
        )

    def statistics(self, dataset: str) -> Mapping[str, Any] | None:
        """Its statistics for a dataset. A fine-tune's own replace those that it inherited."""
        has_own = self.checkpoint.has(_STATISTICS)
        known = (
            self.checkpoint.json(_STATISTICS) if has_own else self.config.get("norm_stats") or {}
        )
        by_name = {name.lower(): statistics for name, statistics in known.items()}
        name = dataset.lower()
        names = (name, f"{name}_no_noops", {"bridge_dataset": "bridge_orig"}.get(name))
        return next((by_name[name] for name in names if name in by_name), None)

    def pixel_values(self, picture: Array) -> Array:
        """[6, 224, 224]: normalised for DINOv2, then for SigLIP."""
        channels = np.tile(picture.transpose(2, 0, 1), (2, 1, 1)) / np.float32(255)
        mean, std = (values.reshape(6, 1, 1) for values in (self.pixel_mean, self.pixel_std))
        return np.asarray((channels - mean) / std)

    def _module(self, module: str) -> str | None:
        names = self.checkpoint.source.walk(depth=1)
        found = [name for name in names if fnmatch(name, f"{module}--*checkpoint.pt")]
        if len(found) > 1 and module not in _REFUSED:
            raise CalibError(
                f"{self.checkpoint.label} has several of one module ({', '.join(found)}). "
                "Keep only the one that belongs to its weights."
            )
        return found[0] if found else None
