"""A rounded matrix taken apart, for methods that keep its scales and choose other codes."""

from torch import Tensor
from torch.nn import functional

from calib.base.errors import CalibError
from calib.nn.blocks import (
    INTEGER_LEVELS,
    INTEGER_TYPES,
    block_type,
    decode,
    pack_integers,
    unpack_integers,
)
from calib.nn.layouts import LAYOUTS, read_scales, write_levels
from calib.quantize.ggml.scales import reciprocal, snap

GRID_TYPES = (*LAYOUTS, *INTEGER_TYPES)
"""The types that give each weight a code of its own."""


class Grid:
    """The values that each weight can take: `scales × level + offsets`, for any of the `levels`.

    `scales`, `offsets` and the present `values` are float32 [rows, width].
    """

    def __init__(self, packed: Tensor, type: str, width: int) -> None:
        if type not in GRID_TYPES:
            raise CalibError(f"{type} has no grid. These types do: {', '.join(GRID_TYPES)}.")
        self._packed, self._type, self.values = packed, type, decode(packed, type, width)
        if type in INTEGER_TYPES:
            scales, offsets, size = unpack_integers(packed)[0], None, width
        else:
            scales, offsets = read_scales(self._blocks(), LAYOUTS[type])
            size = LAYOUTS[type].group_size

        def for_each_weight(values: Tensor) -> Tensor:
            return values.reshape(len(packed), -1).repeat_interleave(size, 1)[:, :width]

        self.levels = LAYOUTS[type].levels if type in LAYOUTS else INTEGER_LEVELS
        self.scales = for_each_weight(scales)
        self.offsets = for_each_weight(scales * 0 if offsets is None else offsets)

    def nearest(self, values: Tensor, columns: int | slice = slice(None)) -> Tensor:
        """The nearest possible values, for the whole matrix or for some of its columns."""
        return self._levels(values, columns) * self.scales[:, columns] + self.offsets[:, columns]

    def pack(self, values: Tensor) -> Tensor:
        """The matrix with the same scales, and with the codes of `nearest(values)`."""
        if not values.isfinite().all():
            raise CalibError("The method gave NaN or infinity. Does it divide by a zero input?")
        levels = self._levels(values, slice(None))
        if self._type in INTEGER_TYPES:
            return pack_integers(self.scales[:, :1], levels)
        blocks, layout = self._blocks().clone(), LAYOUTS[self._type]
        padding = -levels.shape[1] % layout.block_size
        write_levels(blocks, layout, snap(functional.pad(levels, (0, padding)), layout.levels))
        return blocks.view(self._packed.shape)

    def _levels(self, values: Tensor, columns: int | slice) -> Tensor:
        shifted = values.detach() - self.offsets[:, columns]
        return snap(shifted * reciprocal(self.scales[:, columns]), self.levels)

    def _blocks(self) -> Tensor:
        return self._packed.reshape(-1, block_type(self._type).block_bytes)
