"""Rounds one matrix to one of ggml's types. It knows nothing of models."""

from calib.nn.blocks import decode
from calib.quantize.ggml.algebra import gram_matrix
from calib.quantize.ggml.hessian import InputStatistics
from calib.quantize.ggml.rounding import round_matrix

__all__ = ["InputStatistics", "decode", "gram_matrix", "round_matrix"]
