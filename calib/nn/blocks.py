"""ggml's number formats and calib's own, and the values that their bytes stand for.

A packed matrix is uint8 [rows, bytes in a row]. A row is a whole number of blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import gguf
import torch

from calib.base.errors import CalibError, suggest
from calib.nn.layouts import LAYOUTS, read_half, read_levels, read_scales, split_bytes

KEPT = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
W8A8, ROTATED = "W8A8", "W8A8_R"
INTEGER_LEVELS = range(-64, 65)
"""x86 CPUs without VNNI add two products of an input and a weight in 16 bits, and clip the sum
without a word. 2 × 255 × 64 is the most that fits, so these weights are right on every CPU."""
_IQ1_SHIFT = 0.125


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


# In the IQ1, IQ2 and IQ3 types, one code stands for 4 or 8 weights. Each of their decoders takes
# uint8 [blocks, bytes in a block], and gives the float32 values of 256 weights a block.
def _iq1_s(blocks: torch.Tensor) -> torch.Tensor:
    words = _words(blocks[:, 34:], 2)
    points = _points("IQ1_S", blocks[:, 2:34] | _fields(words, 3, 4) << 8)
    return _scaled(_shifted(points, words >> 15), read_half(blocks, 0) * _odd(words >> 12 & 7))


def _iq1_m(blocks: torch.Tensor) -> torch.Tensor:
    nibbles, words = split_bytes(blocks[:, 32:48], 4).long(), _words(blocks[:, 48:], 2)
    points = _points("IQ1_M", blocks[:, :32] | (nibbles & 7) << 8)
    pieces = (words >> 12).byte()  # The block's float16 is spread over the words' top nibbles.
    factor = read_half(pieces[:, ::2] | pieces[:, 1::2] << 4, 0)
    return _scaled(_shifted(points, nibbles >> 3), factor * _odd(_fields(words, 3, 4)))


def _iq2_xxs(blocks: torch.Tensor) -> torch.Tensor:
    codes, rest = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    words = _words(rest.flatten(1), 4)
    points = _points("IQ2_XXS", codes.flatten(1)) * _even_signs(_fields(words, 7, 4))
    return _scaled(points, read_half(blocks, 0) * _odd(words >> 28) / 8)


def _iq2_xs(blocks: torch.Tensor) -> torch.Tensor:
    words = _words(blocks[:, 2:66], 2)
    points = _points("IQ2_XS", words & 511) * _even_signs(words >> 9)
    return _scaled(points, read_half(blocks, 0) * _odd(split_bytes(blocks[:, 66:], 4)) / 8)


def _iq2_s(blocks: torch.Tensor) -> torch.Tensor:
    codes = blocks[:, 2:34] | split_bytes(blocks[:, 66:74], 2).long() << 8
    points = _points("IQ2_S", codes) * _signs(blocks[:, 34:66])
    return _scaled(points, read_half(blocks, 0) * _odd(split_bytes(blocks[:, 74:], 4)) / 8)


def _iq3_xxs(blocks: torch.Tensor) -> torch.Tensor:
    words = _words(blocks[:, 66:], 4)
    points = _points("IQ3_XXS", blocks[:, 2:66]) * _even_signs(_fields(words, 7, 4))
    return _scaled(points, read_half(blocks, 0) * _odd(words >> 28) / 4)


def _iq3_s(blocks: torch.Tensor) -> torch.Tensor:
    codes = blocks[:, 2:66] | split_bytes(blocks[:, 66:74], 1).long() << 8
    points = _points("IQ3_S", codes) * _signs(blocks[:, 74:106])
    return _scaled(points, read_half(blocks, 0) * _odd(split_bytes(blocks[:, 106:], 4)))


DECODERS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
}
GGML_TYPES = {
    name: BlockType(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]])
    for name in (*DECODERS, *LAYOUTS, *KEPT)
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


@cache
def _codebook(name: str, device: torch.device) -> torch.Tensor:
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    return torch.tensor(kind.grid[0, 0], device=device)


@cache
def _sign_tables(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Two tables of eight signs: by a byte, and by seven bits whose parity is the eighth sign."""
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    signs = 1 - 2 * bits.float()
    return signs, torch.cat([signs[:128, :7], signs[:128].prod(1, keepdim=True)], 1)


def _rows(table: torch.Tensor, codes: torch.Tensor) -> torch.Tensor:
    return table.index_select(0, codes.flatten().long()).view(len(codes), -1)


def _points(name: str, codes: torch.Tensor) -> torch.Tensor:
    return _rows(_codebook(name, codes.device), codes)


def _signs(codes: torch.Tensor) -> torch.Tensor:
    return _rows(_sign_tables(codes.device)[0], codes)


def _even_signs(codes: torch.Tensor) -> torch.Tensor:
    return _rows(_sign_tables(codes.device)[1], codes)


def _words(data: torch.Tensor, size: int) -> torch.Tensor:
    """Unsigned little-endian integers of `size` bytes, which need not be aligned."""
    shifts = 8 * torch.arange(size, device=data.device)
    return torch.sum(data.unflatten(1, (-1, size)).long() << shifts, 2)


def _fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    shifts = bits * torch.arange(count, device=words.device)
    return torch.flatten(words[..., None] >> shifts & (2**bits - 1), 1)


def _odd(numbers: torch.Tensor) -> torch.Tensor:
    return 2 * numbers.float() + 1


def _shifted(points: torch.Tensor, is_down: torch.Tensor) -> torch.Tensor:
    shifts = _IQ1_SHIFT * (1 - 2 * is_down.float())
    return (points.view(*shifts.shape, -1) + shifts[..., None]).flatten(1)


def _scaled(points: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    return (points.view(*scales.shape, -1) * scales[..., None]).flatten(1)
