"""ggml's reference rounding, byte for byte, which takes each block's scale from its extremes."""

import torch
from torch import Tensor

from calib.nn.blocks import TYPES
from calib.nn.layouts import LAYOUTS, half_at, write_codes, write_half, write_levels
from calib.quantize.ggml.scales import reciprocal

REFERENCE_TYPES = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")


def reference_blocks(values: Tensor, type: str) -> Tensor:
    """From float32 [blocks, 32]. Each value is rounded as often as in ggml, and in the same order,
    since that decides the ties."""
    layout = LAYOUTS[type]
    lowest, highest = layout.levels[0], layout.levels[-1]
    blocks = values.new_empty(len(values), TYPES[type].block_bytes, dtype=torch.uint8)
    if type == "Q8_0":
        scale = values.abs().amax(1, keepdim=True) / values.new_tensor(highest)
        exact = values * reciprocal(scale)
        levels = exact.frac().mul_(2).trunc_().add_(exact.trunc_())  # Halves go away from zero.
        write_half(blocks, 0, scale)
        write_levels(blocks, layout, levels.clamp_(lowest, highest))
        return blocks
    if layout.has_offsets:
        least, most = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        scale = (most - least) / values.new_tensor(highest)
        codes = (values - least).mul_(reciprocal(scale)).add_(0.5)
        write_half(blocks, layout.factors[0], scale)
        write_half(blocks, layout.factors[1], least)
    else:  # The lowest level is a power of two, so it can enter at any point.
        extreme = values.gather(1, values.abs().argmax(1, keepdim=True))
        codes = torch.rsub(values * reciprocal(extreme), 0.5 - lowest, alpha=-lowest)
        torch.div(extreme, lowest, out=half_at(blocks, 0))
    write_codes(blocks, layout, codes.clamp_(max=highest - lowest))
    return blocks
