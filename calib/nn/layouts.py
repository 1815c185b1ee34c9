"""Where the ggml types that give each weight a code of its own keep their codes and scales.

A weight is `scale × levels[code] + offset`, and a group of weights shares a scale and an offset.
In a block of one group, these two are float16 numbers, the block's *factors*. In a block of
several, each group has small integers, its *multipliers*, which the factors multiply.

Functions take blocks as uint8 [blocks, bytes in a block].
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import gguf
import torch


class Field(NamedTuple):
    """Where a block keeps `bits` bits of each of a run of integers, from their `first_bit` up. The
    bytes begin at `start`, and each holds the bits of integers that are `stride` apart."""

    start: int
    first_bit: int
    bits: int
    stride: int


@dataclass(frozen=True)
class BlockLayout:
    levels: Sequence[int]
    code_fields: tuple[Field, ...]
    factors: tuple[int, ...] = (0,)
    """The bytes at which the scales' factor starts, and the offsets' if there are any."""
    groups: int = 1
    group_size: int = 32
    multipliers: range = range(1, 2)
    multiplier_fields: tuple[Field, ...] = ()
    """Where the scales' multipliers lie, then the offsets'. Q4_K and Q5_K pack them otherwise."""

    @property
    def block_size(self) -> int:
        return self.groups * self.group_size

    @property
    def has_offsets(self) -> bool:
        return len(self.factors) == 2


_BY_BYTE = (*range(128), *range(-128, 0))
_IQ4 = gguf.quants.IQ4_NL.kvalues
LAYOUTS = {
    # Not -128: llama.cpp's kernels negate codes.
    "Q8_0": BlockLayout(range(-127, 128), (Field(2, 0, 8, 32),)),
    "Q4_0": BlockLayout(range(-8, 8), (Field(2, 0, 4, 16),)),
    "Q4_1": BlockLayout(range(16), (Field(4, 0, 4, 16),), (0, 2)),
    "Q5_0": BlockLayout(range(-16, 16), (Field(6, 0, 4, 16), Field(2, 4, 1, 1))),
    "Q5_1": BlockLayout(range(32), (Field(8, 0, 4, 16), Field(4, 4, 1, 1)), (0, 2)),
    "IQ4_NL": BlockLayout(_IQ4, (Field(2, 0, 4, 16),)),
    "IQ4_XS": BlockLayout(
        _IQ4, (Field(8, 0, 4, 16),), (0,),
        8, 32, range(-32, 32), (Field(4, 0, 4, 1), Field(2, 4, 2, 1)),
    ),
    "Q2_K": BlockLayout(
        range(4), (Field(16, 0, 2, 32),), (80, 82),
        16, 16, range(16), (Field(0, 0, 4, 16),),
    ),
    "Q3_K": BlockLayout(
        range(-4, 4), (Field(32, 0, 2, 32), Field(0, 2, 1, 32)), (108,),
        16, 16, range(-32, 32), (Field(96, 0, 4, 8), Field(104, 4, 2, 4)),
    ),
    "Q4_K": BlockLayout(range(16), (Field(16, 0, 4, 32),), (0, 2), 8, 32, range(64)),
    "Q5_K": BlockLayout(
        range(32), (Field(48, 0, 4, 32), Field(16, 4, 1, 32)), (0, 2), 8, 32, range(64)
    ),
    "Q6_K": BlockLayout(
        range(-32, 32), (Field(0, 0, 4, 64), Field(128, 4, 2, 32)), (208,),
        16, 16, range(-128, 128), (Field(192, 0, 8, 16),),
    ),
    # calib's own, for fewer bits than ggml's simple types have and for narrower blocks than its
    # K-quants. Their levels are those of least error for a normal distribution (Max, 1960).
    "N1": BlockLayout((-1, 1), (Field(2, 0, 1, 8),), group_size=64),
    "N2": BlockLayout((-10, -3, 3, 10), (Field(2, 0, 2, 16),), group_size=64),
    "N3": BlockLayout(
        (-26, -16, -9, -3, 3, 9, 16, 26), (Field(2, 0, 2, 16), Field(18, 2, 1, 8)), group_size=64
    ),
}  # fmt: skip


def read_levels(blocks: torch.Tensor, layout: BlockLayout) -> torch.Tensor:
    """int8 [blocks, weights in a block]."""
    return _read_numbers(blocks, layout.code_fields, layout.block_size, layout.levels)


def read_codes(blocks: torch.Tensor, layout: BlockLayout) -> torch.Tensor:
    """As `read_levels`, but each level's place among the levels, for codes of under 8 bits."""
    return _read_numbers(blocks, layout.code_fields, layout.block_size, range(len(layout.levels)))


def write_levels(blocks: torch.Tensor, layout: BlockLayout, levels: torch.Tensor) -> None:
    _write_numbers(blocks, layout.code_fields, levels.reshape(len(blocks), -1), layout.levels)


def write_codes(blocks: torch.Tensor, layout: BlockLayout, codes: torch.Tensor) -> None:
    """The reverse of `read_codes`. Fractions are cut off."""
    _write_numbers(blocks, layout.code_fields, codes, range(len(layout.levels)))


def read_scales(
    blocks: torch.Tensor, layout: BlockLayout
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Each group's scale and offset, as float32 [blocks, groups]."""
    scales, *offsets = (
        factors if multipliers is None else factors * multipliers
        for factors, multipliers in read_factors(blocks, layout)
    )
    return scales, offsets[0] if offsets else None


def read_factors(
    blocks: torch.Tensor, layout: BlockLayout
) -> list[tuple[torch.Tensor, torch.Tensor | None]]:
    """The factors and any multipliers whose products are the scales, then those of any offsets."""
    factors = [read_half(blocks, start) for start in layout.factors]
    if layout.groups == 1:
        return [(factor, None) for factor in factors]
    multipliers = _read_multipliers(blocks, layout).split(layout.groups, 1)
    return list(zip([factors[0], *(-factor for factor in factors[1:])], multipliers, strict=True))


def read_half(blocks: torch.Tensor, start: int) -> torch.Tensor:
    """float32 [blocks, 1]."""
    return half_at(blocks, start).float()


def write_half(blocks: torch.Tensor, start: int, values: torch.Tensor) -> None:
    half_at(blocks, start).copy_(values.reshape(-1, 1))


def half_at(blocks: torch.Tensor, start: int) -> torch.Tensor:
    """A view of each block's float16 at this byte, as [blocks, 1]."""
    return blocks.view(torch.float16)[:, start // 2, None]


def write_multipliers(blocks: torch.Tensor, layout: BlockLayout, multipliers: torch.Tensor) -> None:
    """[blocks, groups] for the scales, followed by as many for any offsets."""
    if layout.multiplier_fields:
        _write_numbers(blocks, layout.multiplier_fields, multipliers, layout.multipliers)
        return
    first, last = multipliers.byte().view(-1, 2, 2, 4).unbind(2)
    blocks[:, 4:12] = (first | last >> 4 << 6).flatten(1)
    blocks[:, 12:16] = last[:, 0] & 15 | last[:, 1] << 4


def _read_multipliers(blocks: torch.Tensor, layout: BlockLayout) -> torch.Tensor:
    count = layout.groups * len(layout.factors)
    if layout.multiplier_fields:
        return _read_numbers(blocks, layout.multiplier_fields, count, layout.multipliers)
    # Four groups have a byte each, whose spare two bits top up the nibbles of the other four.
    first, nibbles = blocks[:, 4:12].unflatten(1, (2, 4)), split_bytes(blocks[:, 12:16], 4, 4)
    return torch.cat([first & 63, nibbles.view(-1, 2, 4) | first >> 6 << 4], 2).flatten(1)


def split_bytes(data: torch.Tensor, bits: int, stride: int = 1) -> torch.Tensor:
    """Unpack [blocks, bytes] into integers of `bits` bits. For each run of `stride` bytes, the
    lowest bits of every byte come first, then the next lowest."""
    data = data.contiguous()  # Whole-tensor operations on bytes are far quicker than broadcasts.
    parts = [data >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack([part.view(-1, stride) for part in parts], 1).view(len(data), -1)


def _read_numbers(
    blocks: torch.Tensor, fields: Sequence[Field], count: int, meanings: Sequence[int]
) -> torch.Tensor:
    if fields[0].bits == 8:  # Whole bytes are signed, and narrower codes index `meanings`.
        return blocks[:, fields[0].start : fields[0].start + count].view(torch.int8)
    codes, *higher = (
        split_bytes(
            blocks[:, field.start :][:, : count * field.bits // 8], field.bits, field.stride
        )
        for field in fields
    )
    for field, bits in zip(fields[1:], higher, strict=True):
        codes |= bits << field.first_bit
    if isinstance(meanings, range):
        return codes.view(torch.int8).add_(meanings.start)
    table = torch.tensor(meanings, dtype=torch.int8, device=blocks.device)
    return table.index_select(0, codes.flatten().int()).view(codes.shape)


def _write_numbers(
    blocks: torch.Tensor, fields: Sequence[Field], numbers: torch.Tensor, meanings: Sequence[int]
) -> None:
    codes = numbers.to(torch.int8).contiguous()
    if not isinstance(meanings, range):
        places = codes.new_tensor([bisect_left(meanings, number) for number in _BY_BYTE])
        codes = places.index_select(0, codes.view(torch.uint8).flatten().int())
    elif meanings.start and fields[0].bits < 8:
        codes = codes - meanings.start
    for field in fields:
        bits = codes.view(torch.uint8)
        bits = bits >> field.first_bit & (2**field.bits - 1) if fields[1:] else bits
        merged, *higher = bits.view(len(blocks), -1, 8 // field.bits, field.stride).unbind(2)
        own = blocks[:, field.start : field.start + merged[0].numel()].view(merged.shape)
        for position, part in enumerate(higher, 1):
            merged = torch.add(merged, part, alpha=2 ** (position * field.bits), out=own)
        if not higher:
            own.copy_(merged)
