"""Rounds one matrix to one of ggml's types. It knows nothing of models."""

from calib.nn.blocks import KEPT, TYPES, BlockType, block_type, decode
from calib.quantize.ggml.gptq import ROW_DAMPING, row_sizes
from calib.quantize.ggml.hessian import WIDEST, InputStatistics, gram_matrix
from calib.quantize.ggml.library import encoder_file
from calib.quantize.ggml.rounding import choose_codes_again, naming, round_matrix

__all__ = [
    "KEPT",
    "ROW_DAMPING",
    "TYPES",
    "WIDEST",
    "BlockType",
    "InputStatistics",
    "block_type",
    "choose_codes_again",
    "decode",
    "encoder_file",
    "gram_matrix",
    "naming",
    "round_matrix",
    "row_sizes",
]
