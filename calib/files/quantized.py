"""Recognises weights that another tool has quantized. Their numbers are codes, and not weights."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from calib.base.errors import CalibError
from calib.files.arrays import BFLOAT16, ForeignArray, StoredArray
from calib.files.compact import PackedArray

_MARKS = {
    "bitsandbytes": r"SCB|weight_format|absmax|quant_map|quant_state",
    "GPTQ or AWQ": r"qweight|qzeros|g_idx",
    "torchao": r"_weight_(qdata|scale)",
    "HQQ": r"W_q",
    "quanto": r"weight\._(data|scale)",
    "torch": r"_packed_params",
    "compressed-tensors or an fp8 quantizer": r"weight_(packed|scale|scale_inv)|scale_weight",
}
"""The parts of names that each tool gives to its codes and scales."""


def already_quantized(label: str, evidence: str) -> CalibError:
    return CalibError(
        f"{label} is quantized already: {evidence}. calib reads only float weights. Use the "
        "checkpoint that it was made from, or dequantize it with the tool that made it."
    )


def require_no_quantizer(label: str, config: Mapping[str, Any]) -> None:
    for settings in (config, config.get("text_config") or {}):
        if key := next(filter(settings.get, ("quantization_config", "compression_config")), None):
            raise already_quantized(label, f"its config.json has a {key}")


def require_no_scales(label: str, names: Iterable[str]) -> None:
    listed = "\n".join(names)
    for tool, marks in _MARKS.items():
        if found := re.search(rf"^.*\.({marks})(\..*)?$", listed, re.MULTILINE):
            raise already_quantized(label, f"it holds {found[0]}, as saved by {tool}")


def require_float(label: str, name: str, stored: StoredArray) -> None:
    """A compact policy's packed matrices pass, since calib knows their scales."""
    is_float = stored.dtype.kind == "f" or stored.dtype == BFLOAT16
    if not is_float and not isinstance(stored, PackedArray):
        kind = stored.kind if isinstance(stored, ForeignArray) else stored.dtype.name
        raise already_quantized(label, f"{name} is of type {kind}")
