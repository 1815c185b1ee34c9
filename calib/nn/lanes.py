"""Shares the CPU's cores out among the items of a batch, in place of within each product."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor


def in_lanes(compute: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """`compute(*batch)` without gradients, for a function that is safe to call from threads.

    A product of a few hundred rows in bfloat16 is so short that cores which share it spend much of
    their time waiting for each other.
    """
    threads = torch.get_num_threads()
    lanes = math.gcd(len(batch[0]), threads)  # Equal shares, so that no core is left idle.
    # Only OpenMP keeps a number of threads for each caller.
    if lanes == 1 or not batch[0].is_cpu or not torch.backends.openmp.is_available():
        with torch.inference_mode():
            return compute(*batch)

    def lane(*share: Tensor) -> Tensor:
        torch.set_num_threads(threads // lanes)
        with torch.inference_mode():
            return compute(*share)

    try:
        with ThreadPoolExecutor(lanes, "calib-lane") as pool:
            return torch.cat(list(pool.map(lane, *(tensor.chunk(lanes) for tensor in batch))))
    finally:
        torch.set_num_threads(threads)  # For the threads that start later.
