"""The IQ1, IQ2 and IQ3 types, in which one *word* stands for 4 or 8 weights.

A word names a point of the type's grid, and a variant of it: its signs, or IQ1's shift. A weight
is `unit × factor × multiplier × level`, where the level comes from the word's row of the codebook.

The readers take uint8 [blocks, bytes in a block], and a block has 256 weights.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import gguf
import torch
from torch import Tensor

from calib.nn.layouts import read_half, split_bytes


class Words(NamedTuple):
    points: Tensor
    variants: Tensor
    factors: Tensor
    """float32 [blocks, 1]."""
    multipliers: Tensor
    """Odd integers [blocks, groups]."""


class CodebookType(NamedTuple):
    read: Callable[[Tensor], Words]
    vary: Callable[[Tensor], Tensor]
    """From the grid [points, weights] to its levels [variants, points, weights]."""
    unit: float


def read_words(blocks: Tensor, type: str) -> tuple[Tensor, Tensor, Tensor]:
    """The words, as int64 [blocks, words], with the factors and the multipliers."""
    points, variants, factors, multipliers = CODEBOOK_TYPES[type].read(blocks)
    grid_size = getattr(gguf.quants, type).grid_shape[0]
    return variants.long() * grid_size + points, factors, multipliers


@cache
def codebook(type: str, device: torch.device) -> Tensor:
    """int8 [words, weights in a word]."""
    kind = getattr(gguf.quants, type)
    kind.init_grid()
    grid = torch.tensor(kind.grid[0, 0], device="cpu")
    return CODEBOOK_TYPES[type].vary(grid).flatten(0, 1).to(device, torch.int8)


def _iq1_s(blocks: Tensor) -> Words:
    rest = _integers(blocks[:, 34:], 2)
    points, is_down = blocks[:, 2:34] | _fields(rest, 3, 4) << 8, rest >> 15
    return Words(points, is_down.repeat_interleave(4, 1), read_half(blocks, 0), _odd(rest >> 12, 3))


def _iq1_m(blocks: Tensor) -> Words:
    nibbles, rest = split_bytes(blocks[:, 32:48], 4).long(), _integers(blocks[:, 48:], 2)
    pieces = (rest >> 12).byte()  # The block's float16 is spread over these integers' top nibbles.
    factors = read_half(pieces[:, ::2] | pieces[:, 1::2] << 4, 0)
    points = blocks[:, :32] | (nibbles & 7) << 8
    return Words(points, nibbles >> 3, factors, _odd(_fields(rest, 3, 4), 3))


def _iq2_xxs(blocks: Tensor) -> Words:
    points, others = blocks[:, 2:].unflatten(1, (8, 2, 4)).unbind(2)
    rest = _integers(others.flatten(1), 4)
    return Words(points.flatten(1), _fields(rest, 7, 4), read_half(blocks, 0), _odd(rest >> 28))


def _iq2_xs(blocks: Tensor) -> Words:
    words, multipliers = _integers(blocks[:, 2:66], 2), _odd(split_bytes(blocks[:, 66:], 4))
    return Words(words & 511, words >> 9, read_half(blocks, 0), multipliers)


def _iq2_s(blocks: Tensor) -> Words:
    points = blocks[:, 2:34] | split_bytes(blocks[:, 66:74], 2).long() << 8
    multipliers = _odd(split_bytes(blocks[:, 74:], 4))
    return Words(points, blocks[:, 34:66], read_half(blocks, 0), multipliers)


def _iq3_xxs(blocks: Tensor) -> Words:
    rest = _integers(blocks[:, 66:], 4)
    signs = _fields(_with_parity(_fields(rest, 7, 4)), 4, 2)
    return Words(blocks[:, 2:66], signs, read_half(blocks, 0), _odd(rest >> 28))


def _iq3_s(blocks: Tensor) -> Words:
    points = blocks[:, 2:66] | split_bytes(blocks[:, 66:74], 1).long() << 8
    signs, multipliers = split_bytes(blocks[:, 74:106], 4), _odd(split_bytes(blocks[:, 106:], 4))
    return Words(points, signs, read_half(blocks, 0), multipliers)


def _shifted(grid: Tensor) -> Tensor:
    """Up, then down, by an eighth. The levels count in eighths."""
    return torch.stack([8 * grid + 1, 8 * grid - 1])


def _signed(grid: Tensor) -> Tensor:
    """A variant has a bit for each weight, which is set where that is negative."""
    size = grid.shape[1]
    return (
        grid
        * (1 - 2 * _fields(torch.arange(2**size, device=grid.device)[:, None], 1, size))[:, None]
    )


def _evenly_signed(grid: Tensor) -> Tensor:
    return _signed(grid)[_with_parity(torch.arange(128, device=grid.device))]


CODEBOOK_TYPES = {
    "IQ1_S": CodebookType(_iq1_s, _shifted, 1 / 8),
    "IQ1_M": CodebookType(_iq1_m, _shifted, 1 / 8),
    "IQ2_XXS": CodebookType(_iq2_xxs, _evenly_signed, 1 / 8),
    "IQ2_XS": CodebookType(_iq2_xs, _evenly_signed, 1 / 8),
    "IQ2_S": CodebookType(_iq2_s, _signed, 1 / 8),
    "IQ3_XXS": CodebookType(_iq3_xxs, _signed, 1 / 4),
    "IQ3_S": CodebookType(_iq3_s, _signed, 1),
}


def _with_parity(signs: Tensor) -> Tensor:
    """Seven signs, and the eighth that makes the number of negative ones even."""
    parity = signs
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return signs | (parity & 1) << 7


def _integers(data: Tensor, size: int) -> Tensor:
    """Unsigned little-endian integers of `size` bytes, which need not be aligned."""
    shifts = 8 * torch.arange(size, device=data.device)
    return torch.sum(data.unflatten(1, (-1, size)).long() << shifts, 2)


def _fields(integers: Tensor, bits: int, count: int) -> Tensor:
    shifts = bits * torch.arange(count, device=integers.device)
    return torch.flatten(integers[..., None] >> shifts & (2**bits - 1), 1)


def _odd(numbers: Tensor, bits: int = 4) -> Tensor:
    return 2 * (numbers & (1 << bits) - 1) + 1
