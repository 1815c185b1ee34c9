"""Gives each part of a batch its own thread and share of the CPU's cores, which is a *lane*."""

import math
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import torch
from torch import Tensor


def in_lanes(compute: Callable[..., Tensor], *batch: Tensor) -> Tensor:
    """`compute(*batch)` without gradients, for a function that is safe to call from threads.

    It pays in bfloat16, where oneDNN spreads a product of a few hundred tokens poorly over cores.
    """
    infer, threads = torch.inference_mode()(compute), torch.get_num_threads()
    count = math.gcd(len(batch[0]), threads)  # Equal shares, so that no core is left idle.
    if count == 1 or not batch[0].is_cpu or not _can_share_out(threads):
        return infer(*batch)
    with ExitStack() as stack:
        lanes = [stack.enter_context(ThreadPoolExecutor(1, "calib-lane")) for _ in range(count)]
        for lane in lanes:
            lane.submit(_keep_to, threads // count).result()
        torch.set_num_threads(threads)  # Any new thread starts with the latest number that was set.
        shares = zip(lanes, *(tensor.chunk(count) for tensor in batch), strict=True)
        running = [lane.submit(infer, *share) for lane, *share in shares]
        return torch.cat([one.result() for one in running])


def _can_share_out(threads: int) -> bool:
    """Only OpenMP keeps a thread count for each caller. If it has pinned the caller to a core,
    every lane would inherit that core."""
    is_pinned = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < threads
    return torch.backends.openmp.is_available() and not is_pinned


def _keep_to(threads: int) -> None:
    torch.get_num_threads()  # Or torch would overwrite the number at this thread's first operation.
    torch.set_num_threads(threads)
