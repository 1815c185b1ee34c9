"""How a packed matrix is held in memory, and expanded to exactly its decoded weights.

ggml's blocks suit a kernel that is written for them. In torch, each pass over the weights counts,
so on a CPU they are regrouped once into *parts* that take few passes. Every part is a tensor of
integers with a row for each of the matrix's, so that it can be cut, and no cast changes it.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, reduce
from typing import Literal

import torch
from torch import Tensor

from calib.nn.blocks import INTEGER_TYPES, KEPT, block_type, decode, read_groups, unpack_integers
from calib.nn.codebooks import CODEBOOK_TYPES, codebook, read_words
from calib.nn.layouts import LAYOUTS, read_codes, read_factors, read_half, read_levels

Parts = tuple[Tensor, ...]

_WORD_TYPES = (torch.uint8, torch.uint16, torch.int32)


@dataclass(frozen=True)
class Expansion:
    """Holds the blocks as they are stored, which works for every type and on every device."""

    type: str

    def regroup(self, packed: Tensor) -> Parts:
        return (packed,)

    def expand(self, *parts: Tensor) -> Tensor:
        """[rows, width with its padding]."""
        return parts[0].view(KEPT[self.type]) if self.type in KEPT else decode(parts[0], self.type)

    def _blocks(self, packed: Tensor) -> Tensor:
        return packed.reshape(-1, block_type(self.type).block_bytes)


class IntegerRows(Expansion):
    """W8A8's levels, apart from their scales."""

    def regroup(self, packed: Tensor) -> Parts:
        scales, levels = unpack_integers(packed)
        return levels.contiguous(), scales.view(torch.int32)

    def expand(self, *parts: Tensor) -> Tensor:
        return parts[0].float().mul_(parts[1].view(torch.float32))


@dataclass(frozen=True)
class EmbeddingRows(Expansion):
    """For the kernels that expand torch's quantized embeddings, in a single pass. Each group
    becomes an embedding: unsigned codes of `bits` bits in order, a scale and an offset. A zero may
    lose its sign."""

    bits: Literal[4, 8]

    def regroup(self, packed: Tensor) -> Parts:
        levels, scales, offsets = read_groups(self._blocks(packed), self.type)
        codes = levels.view(torch.uint8)
        if offsets is None:  # These types have signed levels.
            middle = 2 ** (self.bits - 1)
            codes, offsets = codes + middle, -middle * scales
        numbers = torch.cat([scales, offsets], 1)
        if self.bits == 4:
            pairs = codes.view(torch.int16)
            codes, numbers = (pairs | pairs >> 4).byte(), numbers.half()
        table = torch.cat([codes, numbers.view(torch.uint8)], 1)
        return (table.view(len(packed), -1, table.shape[1]),)

    def expand(self, *parts: Tensor) -> Tensor:
        (table,), kernels = parts, torch.ops.quantized
        is_byte = self.bits == 8
        unpack = kernels.embedding_bag_byte_unpack if is_byte else kernels.embedding_bag_4bit_unpack
        # The kernel is the CPU's: to run elsewhere, build the layer there.
        values: Tensor = unpack(table.flatten(0, 1).cpu()).to(table.device)
        return values.view(table.shape[0], -1)


class _ScaledLevels(Expansion, ABC):
    """Its parts are the codes, the scales and any offsets. Of the last two, each block keeps its
    float16 factor and any int8 multipliers, which take far less memory than their products."""

    @abstractmethod
    def _levels(self, codes: Tensor) -> tuple[Tensor, float]:
        """Bytes [rows, ...], and what a level of one stands for."""

    def expand(self, *parts: Tensor) -> Tensor:
        levels, unit = self._levels(parts[0])
        scales = _per_group(parts[1], unit)
        groups = levels.float().view(len(scales), -1).mul_(scales)
        for offsets in parts[2:]:
            groups.add_(_per_group(offsets, 1))
        return groups.view(len(levels), -1)

    def _with_scales(self, packed: Tensor, codes: Tensor) -> Parts:
        found = read_factors(self._blocks(packed), LAYOUTS[self.type])
        return codes.view(len(packed), -1), *(_scale_part(len(packed), *one) for one in found)


@dataclass(frozen=True)
class ShiftedLevels(_ScaledLevels):
    """For evenly spaced levels. Each byte has one in its top `bits`, which a mask lays bare. The
    spare bits of a row's bytes add up to its last half or quarter, so no code is moved singly."""

    bits: Literal[4, 6]

    def regroup(self, packed: Tensor) -> Parts:
        levels, spare = read_levels(self._blocks(packed), LAYOUTS[self.type]), 8 - self.bits
        *hosts, rest = levels.view(torch.uint8).view(len(packed), 8 // spare, -1).unbind(1)
        for number, host in enumerate(hosts):
            hosts[number] = host << spare | rest & 2**spare - 1
            rest = (rest - hosts[number]) >> spare
        return self._with_scales(packed, torch.cat(hosts, 1))

    def _levels(self, codes: Tensor) -> tuple[Tensor, float]:
        spare = 8 - self.bits
        hosts, step = codes.view(len(codes), self.bits // spare, -1), 2**spare
        levels = codes.new_empty(len(codes), 8 // spare, hosts.shape[2])
        torch.bitwise_and(hosts, 256 - step, out=levels[:, :-1])
        # In the arithmetic of bytes, the last levels are the sum of host n × step ** (n + 1).
        rest, *earlier = reversed(hosts.unbind(1))
        for host in earlier:
            rest = torch.add(host, rest, alpha=step)
        torch.mul(rest, step, out=levels[:, -1])
        return levels.view(torch.int8) if LAYOUTS[self.type].levels[0] < 0 else levels, 1 / step


class LookedUpLevels(_ScaledLevels):
    """For any other levels. A word stands for 4 or 8 of them, which are fetched as one integer."""

    def regroup(self, packed: Tensor) -> Parts:
        blocks, table = self._blocks(packed), _level_table(self.type, packed.device)
        holder = next(t for t in _WORD_TYPES if len(table) <= torch.iinfo(t).max + 1)
        if self.type in CODEBOOK_TYPES:
            words, *scales = read_words(blocks, self.type)
            return words.to(holder).view(len(packed), -1), _scale_part(len(packed), *scales)
        layout = LAYOUTS[self.type]
        digits = read_codes(blocks, layout).view(-1, table.itemsize).T
        terms = [digit.int() * len(layout.levels) ** n for n, digit in enumerate(digits)]
        return self._with_scales(packed, reduce(torch.add, terms).to(holder))

    def _levels(self, codes: Tensor) -> tuple[Tensor, float]:
        # Unlike `index_select`, `gather` shares its rows out among threads.
        table = _level_table(self.type, codes.device).expand(len(codes), -1)
        unit = CODEBOOK_TYPES[self.type].unit if self.type in CODEBOOK_TYPES else 1
        return table.gather(1, codes.long()).view(torch.int8), unit


def quickest_expansion(packed: Tensor, type: str, wide: bool) -> Expansion:
    """With `wide`, each weight may take a whole byte beside its group's scale and offset."""
    if packed.device.type != "cpu" or type in KEPT:
        return Expansion(type)
    if type in INTEGER_TYPES:
        return IntegerRows(type)
    has_4_bits = type in ("Q4_0", "Q4_1") or (wide and type == "N1")
    if has_4_bits and _has_small_scales(packed, type) and _is_exact(rows := EmbeddingRows(type, 4)):
        return rows
    if (wide or type == "Q8_0") and _is_exact(rows := EmbeddingRows(type, 8)):
        return rows
    levels = LAYOUTS[type].levels if type in LAYOUTS else ()
    if not isinstance(levels, range) or len(levels) <= 4:
        return LookedUpLevels(type)
    if len(levels) <= 64:
        return ShiftedLevels(type, 4 if len(levels) <= 16 else 6)
    return Expansion(type)


def _has_small_scales(packed: Tensor, type: str) -> bool:
    """The 4-bit kernel takes its offsets as float16, in which 8 times a scale may overflow."""
    scales = read_half(packed.reshape(-1, block_type(type).block_bytes), 0)
    return bool((8 * scales).half().isfinite().all())


@cache
def _is_exact(rows: EmbeddingRows) -> bool:
    """Whether the kernel exists and is exact here. torch does not promise either."""
    shape, random = (256, block_type(rows.type).block_bytes), torch.Generator().manual_seed(0)
    blocks = torch.randint(256, shape, generator=random, dtype=torch.uint8, device="cpu")
    blocks = blocks[decode(blocks, rows.type).abs().amax(1) < 1000]
    try:
        return torch.equal(rows.expand(*rows.regroup(blocks)), decode(blocks, rows.type))
    except (AttributeError, RuntimeError):
        return False


@cache
def _level_table(type: str, device: torch.device) -> Tensor:
    """For each word, its int8 levels as one integer. Outside the types that have a codebook, the
    digits of a word are its codes."""
    if type in CODEBOOK_TYPES:
        table = codebook(type, device)
    else:
        levels = torch.tensor(LAYOUTS[type].levels, dtype=torch.int8, device=device)
        table = torch.cartesian_prod(*[levels] * (8 if len(levels) <= 4 else 4)).flip(1)
    return table.view(torch.int64 if table.shape[1] == 8 else torch.int32).flatten()


def _scale_part(rows: int, factors: Tensor, multipliers: Tensor | None) -> Tensor:
    part = factors.half().view(torch.int8)
    part = part if multipliers is None else torch.cat([part, multipliers.to(torch.int8)], 1)
    return part.view(rows, -1, part.shape[1])


def _per_group(part: Tensor, unit: float) -> Tensor:
    """float32 [groups, 1]."""
    blocks = part.flatten(0, 1)
    factors = read_half(blocks, 0).mul_(unit)
    return factors if blocks.shape[1] == 2 else blocks[:, 2:].float().mul_(factors).view(-1, 1)
