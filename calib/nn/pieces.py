"""How much of a matrix is worked on at once, on each kind of device.

A CPU is quickest on pieces that stay in its cache. A GPU pays for each operation that it is given,
however small, so it gets whole matrices. The sizes never depend on how much memory is free, since
they decide the last bits of a product, and a resumed run must give the same bytes.
"""

import math
from typing import Literal

import torch

Work = Literal["multiply", "search", "convert"]

CPU_PANEL = 256
_CPU_WEIGHTS: dict[Work, int] = {
    "multiply": 2**20,  # Expanded weights stay in the cache until they are used.
    "search": 2**17,  # They stay there through all the trials of a scale.
    "convert": 2**22,  # A token table then needs no more memory than a layer's matrix.
}
_GPU_WEIGHTS = 2**26  # 256 MiB in float32. The largest matrix of a 7B layer is one piece.


def rows_at_once(work: Work, width: int, device: torch.device) -> int:
    weights = _CPU_WEIGHTS[work] if device.type == "cpu" else _GPU_WEIGHTS
    return max(1, weights // width)


def panel_size(width: int, device: torch.device) -> int:
    """How many columns of a Hessian are summed or factored at once."""
    return CPU_PANEL if device.type == "cpu" else max(CPU_PANEL, _GPU_WEIGHTS // width)


def block_panel_size(rows: int, block_size: int, device: torch.device) -> int:
    """How many columns to take at once, if each block of them makes a [rows, columns] tensor."""
    fitting = 0 if device.type == "cpu" else math.isqrt(_GPU_WEIGHTS // (rows * block_size))
    return max(fitting * block_size, CPU_PANEL, block_size)
