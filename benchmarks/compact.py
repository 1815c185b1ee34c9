"""A compact policy beside its original: python -m benchmarks.compact ORIGINAL COMPACT [DTYPE]."""

import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import calib
from benchmarks.processes import resident_bytes
from calib.contracts.observation import Observation
from calib.policy.latency import latencies
from calib.policy.policy import Policy
from calib.policy.recognition import open_model

_CALLS = 15


def observation(policy: Policy) -> Observation:
    images = dict.fromkeys(policy.cameras, np.full((224, 224, 3), 128, np.uint8))
    width = policy.processor.state_width
    return Observation(
        images, np.zeros(width, np.float32) if width else None, "Pull the drawer open"
    )


def memory(checkpoint: str, dtype: str) -> int:
    """The peak, above that of the same process with its libraries imported and no weights."""
    open_model({"plugin": "auto", "checkpoint": checkpoint}).network()
    idle, policy = resident_bytes(), calib.load_policy(checkpoint, dtype=dtype)
    for _ in range(3):
        policy.act_on([observation(policy)])
    return resident_bytes("VmHWM") - idle


def main(original: str, compact: str, dtype: str = "float32") -> None:
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        before, after = pool.map(memory, [original, compact], [dtype] * 2)
    print(f"| Memory | {before / 1e6:.0f} MB | {after / 1e6:.0f} MB | {after / before:.2f} |")
    policies = [calib.load_policy(path, dtype=dtype) for path in (original, compact)]
    slow, packed = latencies(policies, observation(policies[0]), calls=_CALLS)
    print(f"| Latency | {1e3 * slow:.0f} ms | {1e3 * packed:.0f} ms | {packed / slow:.2f} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
