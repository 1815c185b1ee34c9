"""Pictures to the patches that Qwen's vision towers take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from calib.contracts.model import Inputs
from calib.contracts.sample import Segment
from calib.files.arrays import Array
from calib.nn.network import Network
from calib.nn.tensors import to_torch
from calib.processing.qwen_images import ImageSettings


def run_tower(network: Network, seen: Sequence[tuple[torch.Tensor, Array]]) -> Any:
    """The output of `network.tower` for the patches and grids of a whole batch."""
    pixels = torch.cat([own for own, _ in seen]).to(network.device, network.dtype)
    return network.tower(pixels, network.on_device(np.concatenate([grids for _, grids in seen])))


def image_rows(batch: Sequence[Inputs]) -> list[int]:
    return [int(np.count_nonzero(inputs.sample["segments"] == Segment.IMAGE)) for inputs in batch]


def patches(
    pictures: Sequence[Array], grids: Array, settings: ImageSettings, with_pillow: bool = False
) -> torch.Tensor:
    """Of still images, or of videos whose frames follow each other in `pictures`."""
    length = len(pictures) // len(grids)
    clips = (pictures[start : start + length] for start in range(0, len(pictures), length))
    pairs = zip(clips, grids.tolist(), strict=True)
    return torch.cat([_clip_patches(clip, grid, settings, with_pillow) for clip, grid in pairs])


def resized(picture: Array, height: int, width: int, with_pillow: bool) -> torch.Tensor:
    """uint8 [3, height, width]. The two bicubic filters differ by a grey level or two."""
    if with_pillow:
        image = Image.fromarray(picture).resize((width, height), Image.Resampling.BICUBIC)
        return to_torch(np.asarray(image)).permute(2, 0, 1)
    tensor = to_torch(picture).permute(2, 0, 1)[None]
    return torch.as_tensor(
        functional.interpolate(tensor, (height, width), mode="bicubic", antialias=True)[0]
    )


def _clip_patches(
    clip: Sequence[Array], grid: Sequence[int], settings: ImageSettings, with_pillow: bool
) -> torch.Tensor:
    (times, height, width), patch, merge = grid, settings.patch, settings.merge
    frames = [resized(picture, height * patch, width * patch, with_pillow) for picture in clip]
    frames += frames[-1:] * (times * settings.frames_per_patch - len(frames))
    mean, std = (torch.tensor(values)[:, None, None] for values in (settings.mean, settings.std))
    pixels = (torch.stack(frames) / 255 - mean) / std
    blocks = pixels.reshape(
        times, -1, 3, height // merge, merge, patch, width // merge, merge, patch
    )
    return blocks.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(times * height * width, -1)
