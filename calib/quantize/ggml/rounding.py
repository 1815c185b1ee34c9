"""Rounds a matrix into blocks: to the nearest level, weighted by importance, or by GPTQ."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.nn import functional

from calib.base.errors import CalibError
from calib.nn.blocks import (
    GGML_TYPES,
    INTEGER_LEVELS,
    INTEGER_TYPES,
    KEPT,
    TYPES,
    block_type,
    decode,
    pack_integers,
)
from calib.nn.layouts import LAYOUTS, read_half, read_scales, write_half, write_levels
from calib.nn.pieces import rows_at_once
from calib.quantize.ggml import gptq, library
from calib.quantize.ggml.gptq import InputStatistics
from calib.quantize.ggml.scales import fit_scales, reciprocal, snap

_HAS_REFERENCE = ("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1")
_LEAST_IMPORTANCE = 1e-8
"""A share of the greatest importance. The search would destroy a block that has none at all."""
_MOSTLY = 0.8
"""If GPTQ leaves more than this share of the error, it hardly moves the weights."""
_ROOM = {"N1": 1.2, "N2": 1.05}
"""GPTQ's updates widen the weights' range, so types with very few levels get larger scales."""


@torch.no_grad()
def round_matrix(
    weight: torch.Tensor,
    type: str,
    *,
    importance: torch.Tensor | None = None,
    inputs: InputStatistics | None = None,
    gradients: torch.Tensor | None = None,
) -> torch.Tensor:
    """uint8 [rows, bytes] for [rows, width], which is padded with zero columns to whole blocks.

    With neither statistic, this is ggml's reference rounding, or for a type that has none, a search
    with equal importance. `importance` weights each column's squared error in the search for
    scales. `inputs` turns on GPTQ, and brings an importance of its own. With `gradients` of the
    final answer by the outputs, [samples, rows], GPTQ runs between the rows too. Floating-point
    types are only cast.
    """
    block_type(type)
    library.encoder_file(type)
    _require_finite(weight, "It holds NaN or infinity. Check the checkpoint.")
    if importance is not None:
        _require_finite(importance, "Its inputs overflow or are NaN. Check the data.")
    statistics = (importance, inputs.hessian if inputs else None)
    widths = [len(part) for part in statistics if part is not None]
    if any(width != weight.shape[1] for width in widths):
        raise ValueError(f"statistics of width {widths} do not fit a {list(weight.shape)} matrix")
    step = rows_at_once("convert", weight.shape[1], weight.device)
    if type in KEPT:
        packed = weight.to(KEPT[type], copy=True).contiguous().view(torch.uint8)
    elif inputs is None:
        packed = torch.cat(
            [_nearest(rows.float(), type, importance) for rows in weight.split(step)]
        )
    elif gradients is None:
        packed = _gptq(weight.float(), type, importance, inputs)
    else:
        packed = _gptq_both_ways(weight.float(), type, inputs, gradients)
    for rows in packed.split(step):
        _require_finite(decode(rows, type), f"Its values are too large for {type}. Use F32.")
    return packed


@torch.no_grad()
def choose_codes_again(
    packed: torch.Tensor, weight: torch.Tensor, type: str, inputs: InputStatistics
) -> torch.Tensor:
    """Another encoder's result for `weight`, with its scales kept and new codes by GPTQ."""
    blocks = packed.reshape(-1, TYPES[type].block_bytes).clone()
    _choose_codes(blocks, weight.float(), type, inputs)
    return blocks.view(packed.shape)


def _nearest(weight: torch.Tensor, type: str, importance: torch.Tensor | None) -> torch.Tensor:
    if type in INTEGER_TYPES:
        return _integers(weight)
    values = _padded(weight, type)
    if importance is None and type in _HAS_REFERENCE:
        return _reference_blocks(values.reshape(-1, 32), type).view(len(weight), -1)
    importance = _usable(
        weight.new_ones(weight.shape[1]) if importance is None else importance, type
    )
    if type not in LAYOUTS:
        return library.encode(values, type, importance)
    blocks, layout = fit_scales(values, type, importance, type not in GGML_TYPES), LAYOUTS[type]
    scales, offsets = read_scales(blocks, layout)
    groups = values.reshape(*scales.shape, -1)
    shifted = groups if offsets is None else groups - offsets[..., None]
    write_levels(blocks, layout, snap(shifted * reciprocal(scales)[..., None], layout.levels))
    return blocks.view(len(weight), -1)


def _integers(weight: torch.Tensor, inputs: InputStatistics | None = None) -> torch.Tensor:
    """With so many levels, a search for a better scale than the row's extreme gains nothing."""
    scales = weight.abs().amax(1, keepdim=True) / INTEGER_LEVELS[-1]
    if inputs is None:
        return pack_integers(scales, snap(weight * reciprocal(scales), INTEGER_LEVELS))
    levels = gptq.by_columns(weight, scales, None, weight.shape[1], INTEGER_LEVELS, inputs)
    return pack_integers(scales, levels)


def _reference_blocks(values: torch.Tensor, type: str) -> torch.Tensor:
    """ggml's reference rounding of float32 [blocks, 32], with a scale from each block's extremes.
    The operations are in ggml's order, since that decides the ties."""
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


def _gptq(
    weight: torch.Tensor, type: str, importance: torch.Tensor | None, inputs: InputStatistics
) -> torch.Tensor:
    if type in INTEGER_TYPES:
        return _integers(weight, inputs)
    if type in LAYOUTS:
        packed = _gptq_by_columns(weight, type, importance, inputs)
    else:
        packed = _gptq_by_blocks(weight, type, inputs)
    _fit_factors_again(packed, weight, type, inputs)
    return packed


def _gptq_both_ways(
    weight: torch.Tensor, type: str, inputs: InputStatistics, gradients: torch.Tensor
) -> torch.Tensor:
    rows, width = weight.shape
    packed = weight.new_empty(rows, TYPES[type].row_bytes(width), dtype=torch.uint8)

    def round_rows(numbers: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        packed[numbers] = own = _gptq(values, type, None, inputs)
        decoded = decode(own, type, width)
        _require_finite(decoded, f"Its values are too large for {type}. Use F32.")
        return decoded

    gptq.by_rows(weight, gradients.to(weight), round_rows)
    return packed


def _gptq_by_columns(
    weight: torch.Tensor, type: str, importance: torch.Tensor | None, inputs: InputStatistics
) -> torch.Tensor:
    left = gptq.uncompensated_energy(inputs)
    moves = bool(left.mean() < _MOSTLY * inputs.hessian.diagonal().mean())
    importance = _usable(left if importance is None else importance, type)
    blocks = fit_scales(_padded(weight, type), type, importance, roughly=moves)
    if moves and type in _ROOM:
        write_half(blocks, 0, read_half(blocks, 0) * _ROOM[type])
    _choose_codes(blocks, weight, type, inputs)
    return blocks.view(len(weight), -1)


def _choose_codes(
    blocks: torch.Tensor, weight: torch.Tensor, type: str, inputs: InputStatistics
) -> None:
    layout = LAYOUTS[type]
    scales, offsets = read_scales(blocks, layout)
    scales = scales.view(len(weight), -1)
    offsets = None if offsets is None else offsets.view(scales.shape)
    levels = gptq.by_columns(weight, scales, offsets, layout.group_size, layout.levels, inputs)
    write_levels(blocks, layout, _padded(levels, type))


def _gptq_by_blocks(weight: torch.Tensor, type: str, inputs: InputStatistics) -> torch.Tensor:
    pieces, size = {}, TYPES[type].block_size

    def round_block(first: int, values: torch.Tensor, importance: torch.Tensor) -> torch.Tensor:
        _require_finite(values, f"Its values are too large for {type}. Use F32.")
        pieces[first] = _nearest(values, type, importance)
        return decode(pieces[first], type, values.shape[1])

    gptq.by_blocks(weight, size, round_block, inputs)
    return torch.cat([pieces[first] for first in sorted(pieces)], 1)


def _fit_factors_again(
    packed: torch.Tensor, weight: torch.Tensor, type: str, inputs: InputStatistics
) -> None:
    if type == "IQ1_M":  # Its float16 factor is spread over several bytes' top bits.
        return
    kind, rounded = TYPES[type], decode(packed, type, weight.shape[1])
    gains = gptq.block_gains(weight, rounded, kind.block_size, inputs).view(-1, 1)
    blocks = packed.view(-1, kind.block_bytes)
    for start in LAYOUTS[type].factors if type in LAYOUTS else (0,):
        write_half(blocks, start, read_half(blocks, start) * gains)


def _padded(values: torch.Tensor, type: str) -> torch.Tensor:
    missing = -values.shape[-1] % TYPES[type].block_size
    return functional.pad(values, (0, missing)) if missing else values


def _usable(importance: torch.Tensor, type: str) -> torch.Tensor:
    relative = importance.float() / (float(importance.max()) or 1.0)
    return _padded(relative, type).clamp(min=_LEAST_IMPORTANCE)


@contextmanager
def naming(matrix: str) -> Iterator[None]:
    """The functions here see only values, so their callers say which matrix was refused."""
    try:
        yield
    except CalibError as error:
        raise CalibError(f"{matrix} cannot be rounded. {error}") from None


def _require_finite(values: torch.Tensor, message: str) -> None:
    if not torch.stack(values.aminmax()).isfinite().all():
        raise CalibError(message)
