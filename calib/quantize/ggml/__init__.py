"""Rounds one matrix to one of ggml's types. It knows nothing of models."""

from calib.nn.blocks import decode
from calib.quantize.ggml.gptq import InputStatistics, gram_matrix
from calib.quantize.ggml.rounding import round_matrix

__all__ = ["InputStatistics", "decode", "gram_matrix", "round_matrix"]
