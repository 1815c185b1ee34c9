"""ggml's blocks: decoding them, writing them, and the layers that keep them packed."""

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from calib import CalibError
from calib.nn import layouts
from calib.nn.blocks import GGML_TYPES, TYPES, decode
from calib.nn.codebooks import CODEBOOK_TYPES
from calib.nn.expansions import Expansion
from calib.nn.layouts import LAYOUTS
from calib.nn.packed import PackedLinear, PackedTable
from calib.quantize.ggml import round_matrix

seeds = st.integers(0, 2**32)


def noise(type, seed, rows, blocks_per_row):
    shape = (rows, TYPES[type].row_bytes(blocks_per_row * TYPES[type].block_size))
    return torch.from_numpy(np.random.default_rng(seed).integers(0, 256, shape, np.uint8))


def by_gguf(packed, type):
    with np.errstate(all="ignore"):
        return torch.tensor(gguf.dequantize(packed.numpy(), gguf.GGMLQuantizationType[type]))


@pytest.mark.parametrize("type", GGML_TYPES)
@settings(max_examples=15)
@given(seed=seeds, rows=st.integers(1, 9), blocks_per_row=st.integers(1, 3))
def test_any_bytes_decode_to_the_bits_that_gguf_gives(type, seed, rows, blocks_per_row):
    packed = noise(type, seed, rows, blocks_per_row)
    ours, theirs = decode(packed, type), by_gguf(packed, type)
    assert torch.equal(ours.isnan(), theirs.isnan())
    assert torch.equal(*(values[~theirs.isnan()].view(torch.int32) for values in (ours, theirs)))


@pytest.mark.parametrize(
    ("type", "levels"),
    [("N1", [-1, 1]), ("N2", [-10, -3, 3, 10]), ("N3", [-26, -16, -9, -3, 3, 9, 16, 26])],
)
def test_our_own_types_are_laid_out_as_documented(type, levels):
    packed = noise(type, 0, 5, 1)
    packed[:, :2] = torch.tensor([0.5], dtype=torch.float16).view(torch.uint8)

    def code(data, n):
        if type == "N1":
            return data[2 + n % 8] >> n // 8 & 1
        high = data[18 + n % 8] >> n // 8 & 1 if type == "N3" else 0
        return data[2 + n % 16] >> 2 * (n // 16) & 3 | high << 2

    expected = [[0.5 * levels[code(row, n)] for n in range(64)] for row in packed.tolist()]
    assert decode(packed, type).tolist() == expected


@pytest.mark.parametrize("type", LAYOUTS)
@settings(max_examples=15)
@given(seed=seeds, rows=st.integers(1, 4))
def test_writing_what_was_read_rebuilds_every_byte(type, seed, rows):
    layout, blocks, rebuilt = LAYOUTS[type], noise(type, seed, rows, 1), noise(type, 7, rows, 1)
    layouts.write_levels(rebuilt, layout, layouts.read_levels(blocks, layout))
    if layout.groups > 1:
        layouts.write_multipliers(rebuilt, layout, layouts._read_multipliers(blocks, layout))
    for start in layout.factors:
        rebuilt[:, start : start + 2] = blocks[:, start : start + 2]
    assert torch.equal(rebuilt, blocks)


@pytest.mark.parametrize("type", TYPES)
def test_decoding_stays_on_the_device_of_the_bytes(type):
    values = decode(noise(type, 0, 2, 3).to("meta"), type)
    assert values.is_meta and values.shape == (2, 3 * TYPES[type].block_size)


@pytest.mark.parametrize("type", ["Q4_0", "Q4_1", "Q8_0", "Q3_K", "BF16"])
@pytest.mark.parametrize("fast", [True, False])
def test_a_packed_layer_multiplies_by_exactly_the_decoded_weights(type, fast, monkeypatch):
    monkeypatch.setattr("calib.nn.packed.rows_at_once", lambda *_: 1)  # In several pieces.
    torch.manual_seed(0)
    packed, bias = round_matrix(torch.randn(150, 70), type), torch.randn(150)
    layer, weight = PackedLinear(packed, type, 70, bias, fast), by_gguf(packed, type)[:, :70]
    assert torch.equal(PackedLinear(packed, type, 70, None, fast)(torch.eye(70)).T, weight)
    assert torch.equal(layer(torch.eye(70)), weight.T + bias)
    x = torch.randn(2, 5, 70)
    torch.testing.assert_close(layer(x), functional.linear(x, weight, bias))
    assert layer(x[:0]).shape == (0, 5, 150)
    layer(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x))
    halves = [part.detach().bfloat16() for part in (x, weight, bias)]
    torch.testing.assert_close(layer.bfloat16()(halves[0]), functional.linear(*halves))


@pytest.mark.parametrize("type", [*LAYOUTS, *CODEBOOK_TYPES])
@pytest.mark.parametrize(("wide", "most_bits"), [(False, 7), (True, 12)])
def test_each_layout_in_memory_holds_exactly_the_decoded_weights(
    type, wide, most_bits, monkeypatch
):
    monkeypatch.setattr("calib.nn.packed.rows_at_once", lambda *_: 50)  # In several pieces.
    blocks, width = noise(type, 0, 1500, 1), 3 * TYPES[type].block_size
    largest = decode(blocks, type).abs().amax(1)
    packed = blocks[largest < 1000][: 3 * 130].view(130, -1)
    weight, layer = decode(packed, type), PackedLinear(packed, type, width, wide=wide)
    assert layer.expansion != Expansion(type)
    assert torch.equal(layer(torch.eye(width)).T, weight)
    assert torch.equal(layer.bfloat16()(torch.eye(width).bfloat16()).T, weight.bfloat16())
    bits = 8 * sum(part.nbytes for part in layer.buffers()) / weight.numel()
    assert bits <= (10 if type == "Q8_0" else most_bits)
    assert wide or bits <= TYPES[type].bits_per_weight + 2


def test_scales_too_large_for_the_kernel_take_the_plain_route():
    packed = round_matrix(torch.linspace(-1, 1, 64).view(2, 32) * 2e5, "Q4_0")
    assert torch.equal(PackedLinear(packed, "Q4_0", 32)(torch.eye(32)).T, by_gguf(packed, "Q4_0"))


def test_a_packed_table_looks_rows_up():
    packed, ids = round_matrix(torch.randn(9, 40), "Q4_K"), torch.tensor([[8, 0], [3, 3]])
    table, rows = PackedTable(packed, "Q4_K", 40), by_gguf(packed, "Q4_K")[:, :40]
    assert torch.equal(table(ids), rows[ids]) and table(ids[:0]).shape == (0, 2, 40)
    assert torch.equal(table.bfloat16()(ids), rows[ids].bfloat16())
    with pytest.raises(CalibError, match="A row of 300 Q4_K weights takes 288 bytes"):
        PackedTable(packed, "Q4_K", 300)
