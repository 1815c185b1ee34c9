"""Rounds a matrix into blocks: to the nearest level, weighted by importance, or by GPTQ."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch.nn import functional

from calib.base.errors import CalibError
from calib.base.runtime import Runtime, has_bfloat16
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
from calib.nn.layouts import LAYOUTS, half_at, read_half, read_scales, write_half, write_levels
from calib.nn.pieces import rows_at_once
from calib.quantize.ggml import gptq, library
from calib.quantize.ggml.algebra import is_finite, joined
from calib.quantize.ggml.hessian import InputStatistics
from calib.quantize.ggml.reference import REFERENCE_TYPES, reference_blocks
from calib.quantize.ggml.scales import fit_scales, reciprocal, snap

_NOT_FINITE = "It holds NaN or infinity. Check the checkpoint."
_TOO_LARGE = "Its values are too large for {}. Use F32."
_LEAST_IMPORTANCE = 1e-8
"""A share of the greatest importance. The search would destroy a block that has none at all."""
_FEW_LEVELS = 4
_FINE_BITS, _FINE_DAMPING = 5, 0.01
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
    sections: Sequence[int] | None = None,
) -> torch.Tensor:
    """uint8 [rows, bytes] for [rows, width], which is padded with zero columns to whole blocks.

    With neither statistic, this is ggml's reference rounding, or for a type that has none, a search
    with equal importance. `importance` weights each column's squared error in the search for
    scales. `inputs` turns on GPTQ, and brings an importance of its own. With `gradients` of the
    final answer by the outputs, [samples, rows], GPTQ runs between the rows too. If the matrix
    is a stack of several, `sections` are their numbers of rows, and it runs within each.
    Floating-point types are only cast.
    """
    block_type(type)
    library.encoder_file(type)
    # The reference rounding carries a NaN into its block's scale, so its result alone is checked.
    if importance is not None or inputs or type not in REFERENCE_TYPES:
        _require_finite(weight, _NOT_FINITE)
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
        packed = joined([_nearest(rows.float(), type, importance) for rows in weight.split(step)])
    elif gradients is None:
        packed = _gptq(weight.float(), type, importance, inputs)
    else:
        packed = _gptq_both_ways(weight.float(), type, inputs, gradients, sections)
    if not decodes_finitely(packed, type):
        raise CalibError(_TOO_LARGE.format(type) if is_finite(weight) else _NOT_FINITE)
    return packed


def may_be_rough(type: str, runtime: Runtime, damping: float) -> bool:
    """Whether a run calibrates a matrix of this type with products in bfloat16. Their error is
    small beside the rounding's, which a finer type or less damping would shrink."""
    is_coarse = TYPES[type].bits_per_weight < _FINE_BITS and damping >= _FINE_DAMPING
    return is_coarse and runtime.dtype == "bfloat16" and has_bfloat16(runtime.device)


def decodes_finitely(packed: torch.Tensor, type: str) -> bool:
    """Where a block's values are small multiples of its factors, only those are read."""
    if type not in LAYOUTS:
        step = rows_at_once("multiply", packed.shape[1], packed.device)
        return all(is_finite(decode(rows, type)) for rows in packed.split(step))
    blocks = packed.reshape(-1, TYPES[type].block_bytes)
    sums = (half_at(blocks, start).sum(dtype=torch.float32) for start in LAYOUTS[type].factors)
    return all(math.isfinite(float(total)) for total in sums)


@torch.no_grad()
def choose_codes_again(
    packed: torch.Tensor, weight: torch.Tensor, type: str, inputs: InputStatistics
) -> torch.Tensor:
    """Another encoder's result for `weight`, with its scales kept and new codes by GPTQ."""
    packed = packed.clone(memory_format=torch.contiguous_format)
    step = rows_at_once("convert", weight.shape[1], weight.device)
    for own, rows in zip(packed.split(step), weight.split(step), strict=True):
        _choose_codes(own.view(-1, TYPES[type].block_bytes), rows.float(), type, inputs)
    return packed


def _nearest(weight: torch.Tensor, type: str, importance: torch.Tensor | None) -> torch.Tensor:
    if type in INTEGER_TYPES:
        return _integers(weight)
    values = _padded(weight, type)
    if importance is None and type in REFERENCE_TYPES:
        return reference_blocks(values.reshape(-1, 32), type).view(len(weight), -1)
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


def _gptq(
    weight: torch.Tensor,
    type: str,
    importance: torch.Tensor | None,
    inputs: InputStatistics,
    fits_again: bool = True,
) -> torch.Tensor:
    if len(weight) > (step := rows_at_once("convert", weight.shape[1], weight.device)):
        pieces = weight.tensor_split(-(-len(weight) // step))
        return torch.cat([_gptq(rows, type, importance, inputs, fits_again) for rows in pieces])
    if type in INTEGER_TYPES:
        return _integers(weight, inputs)
    if type in LAYOUTS:
        packed = _gptq_by_columns(weight, type, importance, inputs)
    else:
        packed = _gptq_by_blocks(weight, type, inputs)
    if fits_again:
        _fit_factors_again(packed, weight, type, inputs)
    return packed


def _gptq_both_ways(
    weight: torch.Tensor,
    type: str,
    inputs: InputStatistics,
    gradients: torch.Tensor,
    sections: Sequence[int] | None,
) -> torch.Tensor:
    rows, width = weight.shape
    packed = weight.new_empty(rows, TYPES[type].row_bytes(width), dtype=torch.uint8)
    # Fitting the factors again takes twice the products of GPTQ, and gains little with many levels.
    fits_again = type not in LAYOUTS or len(LAYOUTS[type].levels) <= _FEW_LEVELS

    def round_rows(numbers: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        packed[numbers] = own = _gptq(values, type, None, inputs, fits_again)
        if not decodes_finitely(own, type):
            raise CalibError(_TOO_LARGE.format(type))
        return decode(own, type, width)

    gptq.by_rows(weight, gradients.to(weight), sections or [rows], round_rows, inputs.roughly)
    return packed


def _gptq_by_columns(
    weight: torch.Tensor, type: str, importance: torch.Tensor | None, inputs: InputStatistics
) -> torch.Tensor:
    moves = inputs.moves_weights
    importance = _usable(inputs.energy_left if importance is None else importance, type)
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
        _require_finite(values, _TOO_LARGE.format(type))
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
    if not is_finite(values):
        raise CalibError(message)
