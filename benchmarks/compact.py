"""A compact policy beside its original: python -m benchmarks.compact ORIGINAL COMPACT [DTYPE]."""

import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import Any

import numpy as np

import calib
from benchmarks.processes import resident_bytes
from calib.policy.recognition import open_model

_CALLS = 15


def act(policy: Any) -> None:
    images = dict.fromkeys(policy.cameras, np.full((224, 224, 3), 128, np.uint8))
    width = policy.processor.state_width
    policy.act(images, np.zeros(width, np.float32) if width else None, "Pull the drawer open")


def memory(checkpoint: str, dtype: str) -> int:
    """The peak, above that of the same process with its libraries imported and no weights."""
    open_model({"plugin": "auto", "checkpoint": checkpoint}).network()
    idle, policy = resident_bytes(), calib.load_policy(checkpoint, dtype=dtype)
    for _ in range(3):
        act(policy)
    return resident_bytes("VmHWM") - idle


def latencies(checkpoints: list[str], dtype: str) -> list[float]:
    """Medians of calls made in turn, so that both meet the same load."""
    policies = [calib.load_policy(checkpoint, dtype=dtype) for checkpoint in checkpoints]
    times: list[list[float]] = [[] for _ in policies]
    for _ in range(1 + _CALLS):
        for policy, own in zip(policies, times, strict=True):
            started = time.perf_counter()
            act(policy)
            own.append(time.perf_counter() - started)
    return [statistics.median(own[1:]) for own in times]


def main(original: str, compact: str, dtype: str = "float32") -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        before, after = pool.map(memory, [original, compact], [dtype] * 2)
    print(f"| Memory | {before / 1e6:.0f} MB | {after / 1e6:.0f} MB | {after / before:.2f} |")
    slow, packed = latencies([original, compact], dtype)
    print(f"| Latency | {1e3 * slow:.0f} ms | {1e3 * packed:.0f} ms | {packed / slow:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
