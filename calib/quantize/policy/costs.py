"""What a saved policy costs in memory and time, beside its original."""

from typing import Any

import torch

from calib.base.runtime import Runtime
from calib.policy.latency import STAGES, latencies_by_stage
from calib.policy.model import PolicyModel
from calib.policy.policy import Policy
from calib.quantize.inputs import Frames
from calib.quantize.policy.holding import expanded_bytes, is_small
from calib.sets.calibration_set import CalibrationSet

_TIMED_CALLS, _TIMED_CALLS_IF_LARGE = 7, 3


def measure_costs(
    original: PolicyModel, saved: Policy, frames: Frames, runtime: Runtime
) -> dict[str, Any]:
    network = original.network()
    held = expanded_bytes(network, runtime)
    timed, calls = {"compact": saved}, _TIMED_CALLS_IF_LARGE
    if is_small(network, runtime):
        timed["original"] = original.policy(runtime, frames.processors[0])
        held, calls = timed["original"].nbytes, _TIMED_CALLS
    observation = frames.samples.observation(frames.indices[0])
    found = latencies_by_stage(list(timed.values()), observation, calls=calls)
    seconds = dict(zip(timed, found, strict=True))
    return {
        "memory_bytes": {"original": held, "compact": saved.nbytes},
        "latency_seconds": {"original": None} | {k: own["whole"] for k, own in seconds.items()},
        "latency_by_stage": {k: {s: own[s] for s in STAGES} for k, own in seconds.items()},
        "threads": runtime.threads or torch.get_num_threads(),
        "chunk": _chunk(original, frames),
    }


def _chunk(model: PolicyModel, frames: Frames) -> dict[str, Any] | None:
    """The actions that the robot plays of each chunk, and how many it plays a second."""
    processor = frames.processors[0]
    if processor.answer != "actions":
        return None
    played = min(filter(None, (model.actions_per_chunk, processor.chunk)), default=1)
    return {"actions": played, "fps": control_rate(frames.samples)}


def control_rate(samples: CalibrationSet) -> float | None:
    """Of a mixture's rates the highest counts, since it leaves the least time."""
    rates = (dataset.fps for dataset in samples.record.provenance.datasets)
    return max(filter(None, rates), default=None)
