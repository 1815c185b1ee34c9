"""Writes integer codes into GGUF's blocks, and leaves each block's scales as they are."""

from dataclasses import dataclass

import gguf
import numpy as np

from calib.files.arrays import Array


@dataclass(frozen=True)
class Field:
    """Some bits of every code of a block. A byte holds those of codes that are `lane` apart."""

    offset: int
    first_bit: int
    bits: int
    lane: int


@dataclass(frozen=True)
class Layout:
    levels: tuple[int, ...]
    """What each code stands for, before its block's scale and offset."""
    fields: tuple[Field, ...]
    stored_shift: int = 0
    """Added to a code when it is stored, modulo 256."""


def _uniform(count: int, *fields: Field, stored_shift: int = 0) -> Layout:
    return Layout(tuple(range(count)), fields, stored_shift)


LAYOUTS = {
    "Q4_0": _uniform(16, Field(2, 0, 4, 16)),
    "Q4_1": _uniform(16, Field(4, 0, 4, 16)),
    "Q5_0": _uniform(32, Field(6, 0, 4, 16), Field(2, 4, 1, 1)),
    "Q5_1": _uniform(32, Field(8, 0, 4, 16), Field(4, 4, 1, 1)),
    # -127 to 127. llama.cpp's kernels negate codes, which -128 would not survive.
    "Q8_0": _uniform(255, Field(2, 0, 8, 32), stored_shift=256 - 127),
    "IQ4_NL": Layout(tuple(gguf.quants.IQ4_NL.kvalues), (Field(2, 0, 4, 16),)),
    "Q2_K": _uniform(4, Field(16, 0, 2, 32)),
    "Q3_K": _uniform(8, Field(32, 0, 2, 32), Field(0, 2, 1, 32)),
    "Q4_K": _uniform(16, Field(16, 0, 4, 32)),
    "Q5_K": _uniform(32, Field(48, 0, 4, 32), Field(16, 4, 1, 32)),
    "Q6_K": _uniform(64, Field(0, 0, 4, 64), Field(128, 4, 2, 32)),
}


def pack(blocks: Array, codes: Array, kind: str) -> Array:
    """A copy of a matrix's bytes in which its weights have these uint8 codes."""
    layout = LAYOUTS[kind]
    _, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    packed = blocks.reshape(-1, block_bytes).copy()
    stored = codes.reshape(len(packed), -1) + np.uint8(layout.stored_shift)
    for field in layout.fields:
        shifts = np.arange(0, 8, field.bits, dtype=np.uint8)[:, None]
        bits = stored >> field.first_bit & (2**field.bits - 1)
        lanes = bits.reshape(len(packed), -1, len(shifts), field.lane) << shifts
        merged = np.bitwise_or.reduce(lanes, axis=2).reshape(len(packed), -1)
        packed[:, field.offset : field.offset + merged.shape[1]] = merged
    return packed.reshape(blocks.shape)


def grid(blocks: Array, kind: str) -> tuple[Array, Array]:
    """Each weight's scale and offset: its value is offset + scale × level.

    They are found by letting gguf decode the lowest and the highest code, so that no type's
    packing of its scales has to be repeated here.
    """
    levels, gguf_type = LAYOUTS[kind].levels, gguf.GGMLQuantizationType[kind]
    shape = gguf.quant_shape_from_byte_shape(blocks.shape, gguf_type)
    lowest, highest = (
        gguf.dequantize(pack(blocks, np.full(shape, code, np.uint8), kind), gguf_type)
        for code in (0, len(levels) - 1)
    )
    scale = (highest - lowest) / np.float32(levels[-1] - levels[0])
    return scale, lowest - scale * np.float32(levels[0])
