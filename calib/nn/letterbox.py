"""LeRobot's resize with padding, as SmolVLA, pi0 and pi0.5 use it."""

import torch
from torch.nn import functional

from calib.files.arrays import Array
from calib.nn.tensors import to_torch


def letterbox(
    picture: Array, height: int, width: int, device: str, *, centred: bool, fill: float = 0.0
) -> torch.Tensor:
    """[3, height, width] in -1 to 1. Padding goes to the left and top unless it is `centred`."""
    # With three channels, torch picks its kernel by the number of threads, and the last bit varies.
    four = functional.pad(to_torch(picture, device), (0, 1))
    image = four[None].permute(0, 3, 1, 2) / 255
    ratio = max(image.shape[3] / width, image.shape[2] / height)
    size = [max(1, int(side / ratio)) for side in image.shape[2:]]
    image = functional.interpolate(image, size, mode="bilinear", align_corners=False)[:, :3]
    rows, columns = height - size[0], width - size[1]
    top, left = (rows // 2, columns // 2) if centred else (rows, columns)
    padded = functional.pad(image, (left, columns - left, top, rows - top), value=fill)
    return padded[0].contiguous() * 2 - 1
