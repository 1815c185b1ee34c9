"""Samples as the keyword arguments of a transformers language model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from calib.contracts.sample import (
    NO_LABEL,
    Attention,
    Sample,
    Segment,
    attention_allowed,
    attention_blocks,
)
from calib.files.arrays import Array

_INPUTS = {
    *("inputs_embeds", "input_ids", "position_ids", "segments", "deepstack"),
    *("attention_allowed", "attention_blocks"),
}


@dataclass(frozen=True)
class Batcher:
    """A `DataLoader`'s `collate_fn`."""

    dtype: torch.dtype | str | None
    device: torch.device | str
    attention: Attention | None
    """An attention pattern for samples that record none."""
    targets: bool
    rows: bool

    def loader(self, samples: Sequence[Sample], batch_size: int) -> DataLoader[Any]:
        return DataLoader(cast(Dataset[Any], samples), batch_size, collate_fn=self)

    def __call__(self, given: Sequence[Sample]) -> dict[str, Any]:
        samples = [self._with_pattern(sample) for sample in given]
        dtype = getattr(torch, self.dtype) if isinstance(self.dtype, str) else self.dtype
        batch = collate(samples, dtype or torch.float32, self.device)
        for key in samples[0] if self.targets else ():
            if key not in _INPUTS:
                fill = NO_LABEL if samples[0][key].dtype.kind == "i" else 0
                batch[key] = _padded([sample[key] for sample in samples], self.device, fill)
        if self.rows:
            batch["row"] = torch.tensor([sample["row"] for sample in given], device=self.device)
        return batch

    def _with_pattern(self, sample: Sample) -> Sample:
        if self.attention is None:
            return sample
        blocks = attention_blocks(self.attention, len(sample["inputs_embeds"]))
        return sample | {"attention_allowed": attention_allowed(blocks)}


def _padded(arrays: Sequence[Array], device: torch.device | str, fill: int = 0) -> torch.Tensor:
    """The arrays as one batch, each padded at the end of every axis."""
    shape = [max(sizes) for sizes in zip(*(array.shape for array in arrays), strict=True)]
    batch = np.full([len(arrays), *shape], fill, np.result_type(*{a.dtype for a in arrays}))
    for position, array in enumerate(arrays):
        corner: tuple[int | slice, ...] = (position, *(slice(size) for size in array.shape))
        batch[corner] = array
    return torch.from_numpy(batch).to(device)


def collate(
    samples: Sequence[Sample], dtype: torch.dtype, device: torch.device | str
) -> dict[str, Any]:
    """Pad on the right. The mask is 2-D for causal samples, and 4-D and additive for others."""
    lengths = [len(sample["inputs_embeds"]) for sample in samples]
    embeddings = _padded([sample["inputs_embeds"] for sample in samples], device)
    batch: dict[str, Any] = {"inputs_embeds": embeddings.to(dtype)}
    patterns = [sample["attention_allowed"] for sample in samples]
    if all(np.array_equal(pattern, np.tri(len(pattern), dtype=bool)) for pattern in patterns):
        batch["attention_mask"] = _padded([np.ones(n, np.int64) for n in lengths], device)
    else:
        # A padding token attends to itself, because attending to nothing gives NaN.
        allowed = _padded(patterns, device) | torch.eye(max(lengths), device=device).bool()
        mask = torch.zeros(allowed.shape, dtype=dtype, device=device)
        batch["attention_mask"] = mask.masked_fill(~allowed, torch.finfo(dtype).min)[:, None]
    positions = [s.get("position_ids", np.arange(n)) for s, n in zip(samples, lengths, strict=True)]
    if any(not np.array_equal(p, np.arange(p.shape[-1])) for p in positions):
        batch["position_ids"] = _padded(positions, device).movedim(0, -2)
    if "deepstack" in samples[0]:
        features = np.concatenate([sample["deepstack"] for sample in samples], axis=1)
        batch["deepstack_visual_embeds"] = list(torch.from_numpy(features).to(device, dtype))
        is_image = [sample["segments"] == Segment.IMAGE for sample in samples]
        batch["visual_pos_masks"] = _padded(is_image, device)
    return batch
