"""Pictures, state and tokens to the rows that OpenVLA's Llama receives."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from calib.base.runtime import Runtime
from calib.contracts.model import Inputs
from calib.contracts.sample import Sample, Segment
from calib.files.arrays import Array
from calib.plugins.models.common.weights import Weights, linear, to_numpy, to_torch
from calib.plugins.models.openvla.files import TABLE, OpenVLAFiles
from calib.plugins.models.openvla.modules import PickledModule
from calib.plugins.models.openvla.tower import Tower, packed


class OpenVLAEmbedder:
    def __init__(
        self, files: OpenVLAFiles, runtime: Runtime, is_oft: bool, proprio: bool, fast: bool = True
    ) -> None:
        self._runtime, self._is_oft = runtime, is_oft
        weights = Weights(files.checkpoint, runtime)
        self._table = weights.table(TABLE)
        if proprio and files.proprio_projector:
            module = PickledModule(files.checkpoint, files.proprio_projector, runtime)
            self._proprio = [linear(module, name) for name in ("fc1", "fc2")]
        self._projector = [packed(weights, f"projector.fc{n}", fast) for n in (1, 2, 3)]
        self.towers = [
            Tower(weights.under("vision_backbone.featurizer."), is_dino=True, fast=fast),
            Tower(weights.under("vision_backbone.fused_featurizer."), is_dino=False, fast=fast),
        ]
        self._mean, self._std = (
            to_torch(values, runtime.device)[:, :, None, None]
            for values in (files.pixel_mean, files.pixel_std)
        )

    def __call__(self, batch: Sequence[Inputs]) -> list[Sample]:
        images = self.image_rows(np.stack([p for inputs in batch for p in inputs.pictures]))
        pairs = zip(batch, images.unflatten(0, (len(batch), -1)), strict=True)
        sequences = [self._sequence(inputs.sample, own.flatten(0, 1)) for inputs, own in pairs]
        return [{"inputs_embeds": to_numpy(rows)} for rows in sequences]

    def image_rows(self, pictures: Array) -> torch.Tensor:
        """uint8 [images, 224, 224, 3] to [images, 256, width]."""
        pixels = to_torch(pictures, self._runtime.device).permute(0, 3, 1, 2) / 255
        features = [
            tower(((pixels - mean) / std).to(self._runtime.torch_dtype))
            for tower, mean, std in zip(self.towers, self._mean, self._std, strict=True)
        ]
        first, second, third = self._projector
        rows: torch.Tensor = third(second(first(torch.cat(features, dim=2), gelu=True), gelu=True))
        return rows

    def _sequence(self, sample: Sample, images: torch.Tensor) -> torch.Tensor:
        tokens, segments = self._table(sample["input_ids"]), sample["segments"]
        if self._is_oft:
            tokens[-len(sample["targets"]) : -1] = 0
        state = [self._state_row(sample["proprio"])] if Segment.STATE in segments else []
        return torch.cat([tokens[:1], images, *state, tokens[1:]])

    def _state_row(self, state: Array) -> torch.Tensor:
        values = to_torch(state[None], self._runtime.device).to(self._runtime.torch_dtype)
        return self._proprio[1](functional.gelu(self._proprio[0](values)))
