"""ggml's reference rounding, which takes a block's scale from its extremes alone."""

import torch

from calib.nn.blocks import TYPES
from calib.nn.layouts import LAYOUTS, write_half, write_levels
from calib.quantize.ggml.levels import reciprocal

HAS_REFERENCE = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")


def reference_blocks(values: torch.Tensor, type: str) -> torch.Tensor:
    """For float32 [blocks, 32]. The order of the operations decides the ties, so it is ggml's."""
    layout = LAYOUTS[type]
    lowest, highest = layout.levels[0], layout.levels[-1]
    blocks = values.new_zeros(len(values), TYPES[type].block_bytes, dtype=torch.uint8)
    if type == "Q8_0":
        scale = values.abs().amax(1, keepdim=True) / values.new_tensor(highest)
        exact = values * reciprocal(scale)
        levels = exact.trunc() + (2 * exact.frac()).trunc()  # Halves go away from zero.
    elif layout.has_offsets:
        least, most = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
        scale = (most - least) / values.new_tensor(highest)
        levels = ((values - least) * reciprocal(scale) + 0.5).trunc()
        write_half(blocks, layout.factors[1], least)
    else:
        scale = values.gather(1, values.abs().argmax(1, keepdim=True)) / lowest
        levels = (values * reciprocal(scale) + (0.5 - lowest)).trunc() + lowest
    write_half(blocks, layout.factors[0], scale)
    write_levels(blocks, layout, levels.clamp(lowest, highest))
    return blocks
