"""ggml's number formats and calib's own, and the values that their bytes stand for.

A packed matrix is uint8 [rows, bytes in a row]. A row is a whole number of blocks.
"""

from dataclasses import dataclass

import gguf
import torch

from calib.base.errors import CalibError, suggest
from calib.files.compact import ROTATED, W8A8
from calib.nn.codebooks import CODEBOOK_TYPES, codebook, read_words
from calib.nn.layouts import LAYOUTS, read_levels, read_scales

KEPT = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
INTEGER_LEVELS = range(-64, 65)
"""x86 CPUs without VNNI add two products of an input and a weight in 16 bits, and clip the sum
without a word. 2 × 255 × 64 is the most that fits, so these weights are right on every CPU."""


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

    def matrix_bytes(self, rows: int, width: int) -> int:
        return rows * self.row_bytes(width)


@dataclass(frozen=True)
class IntegerType(BlockType):
    """For a product of integers. A row is its float32 scale and then an int8 for each weight, and
    the matrix comes with the form of its input (`input_forms.py`)."""

    def row_bytes(self, width: int) -> int:
        return 4 + width

    def matrix_bytes(self, rows: int, width: int) -> int:
        return super().matrix_bytes(rows, width) + 2 * 4 * width


def pack_integers(scales: torch.Tensor, levels: torch.Tensor) -> torch.Tensor:
    """From scales [rows, 1] and levels [rows, width]."""
    parts = scales.float().contiguous(), levels.to(torch.int8).contiguous()
    return torch.cat([part.view(torch.uint8) for part in parts], 1)


def unpack_integers(packed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = packed[:, :4].flatten().clone().view(torch.float32)
    return scales[:, None], packed[:, 4:].view(torch.int8)


GGML_TYPES = {
    name: BlockType(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]])
    for name in (*CODEBOOK_TYPES, *LAYOUTS, *KEPT)
    if name in gguf.GGMLQuantizationType.__members__
}
INTEGER_TYPES = {name: IntegerType(name, 1, 1) for name in (W8A8, ROTATED)}
TYPES = GGML_TYPES | {f"N{bits}": BlockType(f"N{bits}", 64, 2 + 8 * bits) for bits in (1, 2, 3)}
TYPES |= INTEGER_TYPES


def block_type(name: str) -> BlockType:
    if name not in TYPES:
        raise CalibError(f"There is no type {name}. {suggest(name.upper(), TYPES)}")
    return TYPES[name]


def decode(packed: torch.Tensor, type: str, width: int | None = None) -> torch.Tensor:
    """float32 [rows, width], bit for bit as the gguf package gives. `width` cuts padding off."""
    kind = block_type(type)
    if type in INTEGER_TYPES:
        scales, levels = unpack_integers(packed)
        return levels.float().mul_(scales)
    blocks = packed.contiguous().view(-1, kind.block_bytes)
    if not len(blocks):
        values = torch.empty(0, device=packed.device)
    elif type in KEPT:
        values = packed.contiguous().view(KEPT[type]).to(torch.float32, copy=True)
    else:
        levels, scales, offsets = read_groups(blocks, type)
        values = levels.float().mul_(scales)
        if offsets is not None:
            values += offsets
    padded = packed.shape[1] // kind.block_bytes * kind.block_size
    return values.view(len(packed), padded)[:, :width]


def read_groups(
    blocks: torch.Tensor, type: str
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """int8 levels [groups, weights in a group], and float32 scales and any offsets [groups, 1]."""
    if type in CODEBOOK_TYPES:
        words, factors, multipliers = read_words(blocks, type)
        levels = codebook(type, blocks.device).index_select(0, words.flatten())
        scales, offsets = factors * multipliers * CODEBOOK_TYPES[type].unit, None
    else:
        levels = read_levels(blocks, LAYOUTS[type])
        scales, offsets = read_scales(blocks, LAYOUTS[type])
    offsets = None if offsets is None else offsets.reshape(-1, 1)
    return levels.reshape(scales.numel(), -1), scales.reshape(-1, 1), offsets
