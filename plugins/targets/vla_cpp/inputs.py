"""On a CPU, ggml rounds the input of a packed matrix to 8 bits, in blocks as long as its own."""

from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.blocks import KEPT, BlockType
from calib.quantize.target import InputRounding


def ggml_rounding(kind: BlockType) -> InputRounding | None:
    if kind.name in KEPT:
        return None
    return partial(_in_blocks, kind.block_size)


def _in_blocks(size: int, x: Tensor) -> Tensor:
    """Q8_0 or Q8_1 for blocks of 32, whose scale is a float16, and Q8_K for blocks of 256."""
    blocks = functional.pad(x.float(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    levels = torch.where(scales > 0, blocks / scales, 0).round()
    values: Tensor = levels * (scales.half() if size == 32 else scales)
    return values.flatten(-2)[..., : x.shape[-1]].to(x.dtype)
