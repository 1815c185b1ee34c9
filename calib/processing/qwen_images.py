"""How Qwen's vision-language models size images, and which positions their rows get."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from calib.contracts.sample import Segment
from calib.files.arrays import Array

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""For a checkpoint that brings none."""


@dataclass(frozen=True)
class ImageSettings:
    patch: int
    merge: int
    frames_per_patch: int
    min_pixels: int
    max_pixels: int
    mean: Sequence[float]
    std: Sequence[float]

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        """From a preprocessor's configuration, in which `size` may be stale."""
        return cls(
            config["patch_size"],
            config["merge_size"],
            config["temporal_patch_size"],
            config.get("min_pixels") or config["size"]["shortest_edge"],
            config.get("max_pixels") or config["size"]["longest_edge"],
            config["image_mean"],
            config["image_std"],
        )

    def grid(self, height: int, width: int, frames: int = 1) -> tuple[int, int, int]:
        """Patches in time, height and width, after resizing."""
        unit, sides = self.patch * self.merge, (height, width)
        units = [round(side / unit) for side in sides]
        if math.prod(units) * unit**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            units = [max(1, math.floor(side / shrink / unit)) for side in sides]
        elif math.prod(units) * unit**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            units = [math.ceil(side * grow / unit) for side in sides]
        return -(-frames // self.frames_per_patch), units[0] * self.merge, units[1] * self.merge

    def rows(self, grid: Sequence[int]) -> int:
        return math.prod(grid) // self.merge**2

    def positions(
        self, segments: Array, grids: Sequence[Sequence[int]], time_step: int = 0
    ) -> Array:
        """[3, rows]: time, height and width. `time_step` separates the patches of a video."""
        parts: list[Array] = []
        row = position = 0
        starts = np.flatnonzero(np.diff((segments == Segment.IMAGE).astype(int), prepend=0) == 1)
        for start, (times, height, width) in zip(starts.tolist(), grids, strict=True):
            parts.append(np.tile(position + np.arange(start - row), (3, 1)))
            cells = np.indices((times, height // self.merge, width // self.merge)).reshape(3, -1)
            parts.append(position + start - row + cells * [[time_step], [1], [1]])
            row, position = start + cells.shape[1], int(parts[-1].max()) + 1
        parts.append(np.tile(position + np.arange(len(segments) - row), (3, 1)))
        return np.concatenate(parts, axis=1).astype(np.int64)
