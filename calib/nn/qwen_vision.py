"""Pictures to the patches that Qwen's vision towers take, and the Qwen3-VL that models share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.nn import functional

from calib.contracts.model import Inputs
from calib.contracts.sample import Segment
from calib.files.arrays import Array
from calib.nn.building import settings_of
from calib.nn.decoder import Decoder
from calib.nn.network import Embedded, Network
from calib.nn.tensors import to_torch
from calib.processing.qwen_images import ImageSettings


def mount_qwen3_tower(network: Network, path: str, config: Mapping[str, Any]) -> None:
    from transformers import Qwen3VLVisionConfig, Qwen3VLVisionModel

    network.mount("tower", path, Qwen3VLVisionModel(Qwen3VLVisionConfig(**settings_of(config))))


def mount_qwen3_language(network: Network, config: Mapping[str, Any]) -> None:
    from transformers import Qwen3VLTextConfig

    decoder = Decoder("qwen3", Qwen3VLTextConfig(**settings_of(config)))
    network.mount("language", network.tensors.language, decoder)


def qwen3_rows(
    network: Network, batch: Sequence[Inputs], settings: ImageSettings
) -> list[Embedded]:
    """Each sample's rows, and what is added to its images' rows after the first layers."""
    grids = [inputs.sample["image_grid_thw"] for inputs in batch]
    pixels = [
        (patches(i.pictures, grid, settings), grid) for i, grid in zip(batch, grids, strict=True)
    ]
    seen, counts = run_tower(network, pixels), image_rows(batch)
    levels = torch.stack(seen.deepstack_features).split(counts, dim=1)
    return [
        {"inputs_embeds": network.assemble(inputs.sample, {Segment.IMAGE: rows}), "deepstack": own}
        for inputs, rows, own in zip(batch, seen.pooler_output.split(counts), levels, strict=True)
    ]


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


def resized(picture: Array, height: int, width: int, mode: str) -> torch.Tensor:
    """uint8 [3, height, width]. `mode` is torch's, or `pillow` for Pillow's bicubic filter, which
    differs from torch's by a grey level or two."""
    if mode == "pillow":
        image = Image.fromarray(picture).resize((width, height), Image.Resampling.BICUBIC)
        return to_torch(np.asarray(image)).permute(2, 0, 1)
    tensor = to_torch(picture).permute(2, 0, 1)[None]
    return torch.as_tensor(
        functional.interpolate(tensor, (height, width), mode=mode, antialias=True)[0]
    )


def _clip_patches(
    clip: Sequence[Array], grid: Sequence[int], settings: ImageSettings, with_pillow: bool
) -> torch.Tensor:
    (times, height, width), patch, merge = grid, settings.patch, settings.merge
    mode = "pillow" if with_pillow else "bicubic"
    frames = [resized(picture, height * patch, width * patch, mode) for picture in clip]
    frames += frames[-1:] * (times * settings.frames_per_patch - len(frames))
    mean, std = (torch.tensor(values)[:, None, None] for values in (settings.mean, settings.std))
    pixels = (torch.stack(frames) / 255 - mean) / std
    blocks = pixels.reshape(
        times, -1, 3, height // merge, merge, patch, width // merge, merge, patch
    )
    return blocks.permute(0, 3, 6, 4, 7, 2, 1, 5, 8).reshape(times * height * width, -1)
