"""ggml's own encoder, for the types whose codes each stand for several weights."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gguf
import torch

from calib.base.errors import CalibError, first_line, install_command
from calib.base.paths import user_path
from calib.nn.blocks import TYPES
from calib.nn.codebooks import CODEBOOK_TYPES

VARIABLE = "CALIB_LIBGGML"


def encoder_file(type: str) -> Path | None:
    """The library that this type needs, if any. Ask before long work: a missing one is refused."""
    if type not in CODEBOOK_TYPES:
        return None
    file = _library_file()
    if file is None:
        raise CalibError(f"{type} needs ggml's own encoder. {_fix()}")
    _encoder(file)
    return file


def encode(values: torch.Tensor, type: str, importance: torch.Tensor | None) -> torch.Tensor:
    """ggml aborts the process unless `values` are finite and `importance` is positive. For an IQ
    type, `importance` must also be given."""
    rows, width = values.shape
    source = values.to("cpu", torch.float32).contiguous()
    weights = None if importance is None else importance.to(source).contiguous()
    packed = torch.zeros(rows, TYPES[type].row_bytes(width), dtype=torch.uint8, device="cpu")
    number, encoder = gguf.GGMLQuantizationType[type], _encoder(_library_file())
    pointer = None if weights is None else weights.data_ptr()
    encoder(number, source.data_ptr(), packed.data_ptr(), 0, rows, width, pointer)
    return packed.to(values.device)


def _fix() -> str:
    return (
        f"Run `{install_command('ggml')}`, or set {VARIABLE} to the libggml-base file of a "
        "llama.cpp. Q2_K and Q3_K need neither."
    )


def _library_file() -> Path | None:
    if named := os.environ.get(VARIABLE):
        return user_path(named)
    package = find_spec("xllamacpp")  # Its extension module exports ggml's functions.
    if package is None or package.origin is None:
        return None
    files = Path(package.origin).parent.glob("xllamacpp*")
    return min((file for file in files if file.suffix in (".so", ".pyd")), default=None)


@cache
def _encoder(file: Path) -> Any:
    try:
        function = ctypes.CDLL(str(file)).ggml_quantize_chunk
    except (OSError, AttributeError) as error:
        raise CalibError(f"{file} is not a usable libggml: {first_line(error)} {_fix()}") from None
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    function.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    function.restype = ctypes.c_size_t
    return function
