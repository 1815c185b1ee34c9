"""Packing codes into blocks, and choosing them."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from calib.quantize.language.packing import LAYOUTS, grid, pack
from calib.quantize.language.rounding import Compensator, gram_matrix

# Where each block keeps its float16 scales.
HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


@pytest.mark.parametrize("kind", LAYOUTS)
@given(seed=st.integers(0, 2**32), rows=st.integers(1, 4), blocks_per_row=st.integers(1, 3))
def test_packing_is_exact(kind, seed, rows, blocks_per_row):
    random, gguf_type = np.random.default_rng(seed), gguf.GGMLQuantizationType[kind]
    size, block_bytes = gguf.GGML_QUANT_SIZES[gguf_type]
    blocks = random.integers(0, 256, (rows * blocks_per_row, block_bytes), np.uint8)
    for start in HALVES.get(kind, [0]):  # Small binary fractions, so that no arithmetic rounds.
        blocks[:, start : start + 2] = (
            (random.integers(-8, 9, (len(blocks), 1)) / 64).astype("<f2").view(np.uint8)
        )
    blocks, levels = blocks.reshape(rows, -1), np.array(LAYOUTS[kind].levels, np.float32)
    codes = random.integers(0, len(levels), (rows, blocks_per_row * size), np.uint8)
    packed, (scale, offset) = pack(blocks, codes, kind), grid(blocks, kind)
    assert np.array_equal(gguf.dequantize(packed, gguf_type), offset + scale * levels[codes])
    assert np.array_equal(grid(packed, kind), (scale, offset))
    if kind != "Q8_0":  # Its code -128 is never chosen.
        own = np.abs(
            (offset + scale * levels[:, None, None]) - gguf.dequantize(blocks, gguf_type)
        ).argmin(axis=0)
        assert np.array_equal(
            gguf.dequantize(pack(blocks, own.astype(np.uint8), kind), gguf_type),
            gguf.dequantize(blocks, gguf_type),
        )


def test_the_codes_are_gptqs_and_beat_rounding():
    torch.manual_seed(0)
    inputs = (torch.randn(900, 20) @ torch.randn(20, 300) + torch.randn(900, 300) / 3).double()
    weight, gram = torch.randn(8, 300).double(), gram_matrix(inputs)
    scale, offset = torch.full_like(weight, 0.5), torch.full_like(weight, -4)
    codes = Compensator(gram, 0.02).codes(weight, scale, offset, range(16))

    order = gram.diagonal().argsort(descending=True)
    damped = gram[order][:, order] + 0.02 * gram.diagonal().mean() * torch.eye(300)
    upper, left = torch.linalg.cholesky(damped.inverse(), upper=True), weight[:, order]
    for column in range(300):
        code = ((left[:, column] + 4) * 2).round().clamp(0, 15)
        assert torch.equal(code.byte(), codes[:, order[column]])
        left -= ((left[:, column] - (code / 2 - 4)) / upper[column, column])[:, None] * upper[
            column
        ]

    def error(codes):
        return (inputs @ (codes / 2 - 4 - weight).T).norm()

    assert error(codes.double()) < error(((weight + 4) * 2).round().clamp(0, 15)) / 2


def test_dead_inputs_and_empty_blocks_are_harmless():
    zeros = torch.zeros(2, 32)
    codes = Compensator(torch.zeros(32, 32), 0.02).codes(torch.ones(2, 32), zeros, zeros, range(16))
    assert not codes.any()
