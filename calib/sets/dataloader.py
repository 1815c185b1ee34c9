"""Samples as the keyword arguments of a transformers language model."""

from collections.abc import Sequence
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from calib.contracts.sample import Sample, Segment


def make_dataloader(
    samples: Sequence[Sample],
    dtype: torch.dtype | str | None,
    batch_size: int,
    device: torch.device | str,
) -> DataLoader[Any]:
    dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.float32
    collate_fn = partial(collate, dtype=dtype, device=device)
    return DataLoader(cast(Dataset[Any], samples), batch_size, collate_fn=collate_fn)


def collate(
    samples: Sequence[Sample], dtype: torch.dtype, device: torch.device | str
) -> dict[str, Any]:
    """Pad on the right. The mask is 2-D for causal samples, and 4-D and additive for others."""
    lengths = [len(sample["inputs_embeds"]) for sample in samples]
    rows = max(lengths)

    def padded(arrays: Sequence[np.ndarray], *axes: int) -> torch.Tensor:
        def pad(array: np.ndarray) -> np.ndarray:
            widths = [(0, 0)] * array.ndim
            for axis in axes:
                widths[axis] = (0, rows - array.shape[axis])
            return np.pad(array, widths)

        return torch.from_numpy(np.stack([pad(array) for array in arrays])).to(device)

    batch: dict[str, Any] = {
        "inputs_embeds": padded([s["inputs_embeds"] for s in samples], 0).to(dtype)
    }
    patterns = [sample["attention_allowed"] for sample in samples]
    if all(np.array_equal(pattern, np.tri(len(pattern), dtype=bool)) for pattern in patterns):
        batch["attention_mask"] = padded([np.ones(length, np.int64) for length in lengths], 0)
    else:
        # A padding row sees itself, because a row that sees nothing gives NaN.
        allowed = padded(patterns, 0, 1) | torch.eye(rows, dtype=torch.bool, device=device)
        mask = torch.zeros(allowed.shape, dtype=dtype, device=device)
        batch["attention_mask"] = mask.masked_fill(~allowed, torch.finfo(dtype).min)[:, None]
    positions = [s.get("position_ids", np.arange(n)) for s, n in zip(samples, lengths, strict=True)]
    if any(not np.array_equal(p, np.arange(p.shape[-1])) for p in positions):
        batch["position_ids"] = padded(positions, -1).movedim(0, -2)
    if "deepstack" in samples[0]:
        features = np.concatenate([sample["deepstack"] for sample in samples], axis=1)
        batch["deepstack_visual_embeds"] = list(torch.from_numpy(features).to(device, dtype))
        batch["visual_pos_masks"] = padded([s["segments"] == Segment.IMAGE for s in samples], 0)
    return batch
