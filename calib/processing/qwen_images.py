"""How Qwen's vision-language models size images, cut them into patches and give them positions."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from calib.contracts.sample import Sample, Segment, token_rows
from calib.files.arrays import Array
from calib.processing.resizing import Filter, resize

CHAT_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
"""The template for a checkpoint that brings none."""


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
        """Read a preprocessor's configuration. Its `size` may be stale, so that comes second."""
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
        """How many patches a resized image or video has in time, height and width."""
        unit, sides = self.patch * self.merge, (height, width)
        units = [round(side / unit) for side in sides]
        if math.prod(units) * unit**2 > self.max_pixels:
            shrink = math.sqrt(height * width / self.max_pixels)
            units = [max(1, math.floor(side / shrink / unit)) for side in sides]
        elif math.prod(units) * unit**2 < self.min_pixels:
            grow = math.sqrt(self.min_pixels / (height * width))
            units = [math.ceil(side * grow / unit) for side in sides]
        return -(-frames // self.frames_per_patch), units[0] * self.merge, units[1] * self.merge

    def tokens(self, grid: Sequence[int]) -> int:
        return math.prod(grid) // self.merge**2

    def sequence(
        self, ids: Array, segments: Array, grids: Sequence[Sequence[int]], time_step: int = 0
    ) -> Sample:
        """A causal sample whose positions are [3, tokens]: time, height and width.

        `time_step` is how far apart in time the patches of a video are placed.
        """
        parts: list[Array] = []
        done = position = 0
        starts = np.flatnonzero(np.diff((segments == Segment.IMAGE).astype(int), prepend=0) == 1)
        for start, (times, height, width) in zip(starts.tolist(), grids, strict=True):
            parts.append(np.tile(position + np.arange(start - done), (3, 1)))
            cells = np.indices((times, height // self.merge, width // self.merge)).reshape(3, -1)
            parts.append(position + start - done + cells * [[time_step], [1], [1]])
            done, position = start + cells.shape[1], int(parts[-1].max()) + 1
        parts.append(np.tile(position + np.arange(len(segments) - done), (3, 1)))
        return token_rows(ids, segments, "causal") | {
            "position_ids": np.concatenate(parts, axis=1).astype(np.int64),
            "image_grid_thw": np.array(grids, np.int64),
        }

    def patches(
        self, pictures: Sequence[Array], grids: Array, filter: Filter, window: int | None = None
    ) -> Sample:
        """What the tower takes, of still images or of videos whose frames follow each other.

        `cells` has each patch's row and column, and its picture's count of rows and of columns.
        A patch attends to those of its frame, or of its `window`, which is a side in pixels.
        """
        length = len(pictures) // len(grids)
        clips = [pictures[start : start + length] for start in range(0, len(pictures), length)]
        patches = [self._cut(*pair, filter) for pair in zip(clips, grids.tolist(), strict=True)]
        frames = [self._cells(*grid[1:]) for grid in grids.tolist() for _ in range(grid[0])]
        cells = np.concatenate(frames)
        frame = np.repeat(np.arange(len(frames)), [len(own) for own in frames])[:, None]
        arrays = {"patches": np.concatenate(patches), "cells": cells} | _groups("frame", frame)
        if window:
            side = window // (self.patch * self.merge) * self.merge
            arrays |= _groups("window", np.hstack([frame, cells[:, :2] // side]))
        return arrays

    def _cut(self, clip: Sequence[Array], grid: Sequence[int], filter: Filter) -> Array:
        (times, height, width), patch, merge = grid, self.patch, self.merge
        frames = [resize(picture, (height * patch, width * patch), filter) for picture in clip]
        frames += frames[-1:] * (times * self.frames_per_patch - len(frames))
        mean, std = (np.array(values, np.float32)[:, None] for values in (self.mean, self.std))
        squares = np.stack(frames).reshape(
            times, -1, height // merge, merge, patch, width // merge, merge, patch, 3
        )
        cut = squares.transpose(0, 2, 5, 3, 6, 8, 1, 4, 7).reshape(math.prod(grid), 3, -1)
        return np.reshape((cut / np.float32(255) - mean) / std, (len(cut), -1))

    def _cells(self, height: int, width: int) -> Array:
        """The `cells` of one picture, in the tower's order: patches that merge into a token are
        adjacent."""
        merge = self.merge
        places = np.indices((height, width)).reshape(2, height // merge, merge, -1, merge)
        ordered = places.transpose(1, 3, 2, 4, 0).reshape(-1, 2)
        return np.hstack([ordered, np.broadcast_to([height, width], ordered.shape)])


def _groups(kind: str, labels: Array) -> Sample:
    """Patches with equal labels as `KIND_members` [groups, longest], filled up with -1, and each
    patch's place in that table, `KIND_places`."""
    _, group, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    members = np.full((len(counts), counts.max()), -1, np.int64)
    is_member = np.arange(counts.max()) < counts[:, None]
    members[is_member] = order = np.argsort(group.ravel(), kind="stable")
    places = np.flatnonzero(is_member)[order.argsort()]
    return {f"{kind}_members": members, f"{kind}_places": places}
