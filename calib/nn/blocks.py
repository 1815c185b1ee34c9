"""ggml's number formats, and the values that their bytes stand for.

A packed matrix is uint8 [rows, bytes in a row]. A row is a whole number of blocks.
"""

from dataclasses import dataclass

import gguf
import torch

from calib.base.errors import CalibError, suggest
from calib.nn.codebooks import DECODERS
from calib.nn.layouts import LAYOUTS, read_levels, read_scales

KEPT = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


@dataclass(frozen=True)
class BlockType:
    name: str
    block_size: int
    block_bytes: int

    @property
    def bits_per_weight(self) -> float:
        """This counts the scales, but not any padding."""
        return 8 * self.block_bytes / self.block_size

    def padded(self, width: int) -> int:
        return width + -width % self.block_size

    def row_bytes(self, width: int) -> int:
        return self.padded(width) // self.block_size * self.block_bytes


GGML_TYPES = {
    name: BlockType(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]])
    for name in (*DECODERS, *LAYOUTS, *KEPT)
    if name in gguf.GGMLQuantizationType.__members__
}
TYPES = GGML_TYPES | {f"N{bits}": BlockType(f"N{bits}", 64, 2 + 8 * bits) for bits in (1, 2, 3)}


def block_type(name: str) -> BlockType:
    if name not in TYPES:
        raise CalibError(f"There is no type {name}. {suggest(name.upper(), TYPES)}")
    return TYPES[name]


def decode(packed: torch.Tensor, type: str, width: int | None = None) -> torch.Tensor:
    """float32 [rows, width], bit for bit as the gguf package gives. `width` cuts padding off."""
    kind = block_type(type)
    blocks = packed.contiguous().view(-1, kind.block_bytes)
    if not len(blocks):
        values = torch.empty(0, device=packed.device)
    elif type in KEPT:
        values = packed.contiguous().view(KEPT[type]).to(torch.float32, copy=True)
    elif type in DECODERS:
        values = DECODERS[type](blocks)
    else:
        scales, offsets = read_scales(blocks, LAYOUTS[type])
        values = read_levels(blocks, LAYOUTS[type]).float().view(*scales.shape, -1)
        values *= scales[..., None]
        if offsets is not None:
            values += offsets[..., None]
    padded = packed.shape[1] // kind.block_bytes * kind.block_size
    return values.view(len(packed), padded)[:, :width]
