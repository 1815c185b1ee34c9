"""How long a policy takes to answer one observation, and in which stage."""

import time
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from statistics import median
from typing import Any

from calib.contracts.observation import Observation
from calib.files.arrays import Array
from calib.policy.policy import Policy

_ENGINE_STAGES = ("embed", "prefill", "step")
STAGES = ("processor", *_ENGINE_STAGES)
"""`processor` is all that is not the engine's, and `step` is all the steps together."""


def latencies(
    policies: Sequence[Policy], observation: Observation, noise: Array | None = None, calls: int = 3
) -> list[float]:
    """Each policy's median seconds."""
    return [own["whole"] for own in latencies_by_stage(policies, observation, noise, calls)]


def latencies_by_stage(
    policies: Sequence[Policy], observation: Observation, noise: Array | None = None, calls: int = 3
) -> list[dict[str, float]]:
    """Each policy's median seconds for the `whole` call and for each stage, over at least `calls`
    calls, and more while they are quick.

    The policies take turns, so that all meet the same load. The first call of each is not counted,
    since it also picks kernels.
    """
    rounds: list[list[Mapping[str, float]]] = []
    spent = 0.0
    while len(rounds) <= (3 * calls if spent < 1.0 else calls):
        rounds.append([_timed_call(policy, observation, noise) for policy in policies])
        spent += sum(own["whole"] for own in rounds[-1]) if rounds[1:] else 0
    return [
        {stage: median(call[stage] for call in own) for stage in ("whole", *STAGES)}
        for own in zip(*rounds[1:], strict=True)
    ]


def _timed_call(policy: Policy, observation: Observation, noise: Array | None) -> dict[str, float]:
    seconds, timed = dict.fromkeys(_ENGINE_STAGES, 0.0), copy(policy)
    timed.engine = engine = copy(policy.engine)

    def run(stage: str, compute: Callable[[Any], dict[str, Any]], tensors: Any) -> dict[str, Any]:
        start = time.perf_counter()
        outputs = compute(tensors)
        engine.wait()
        seconds[stage] += time.perf_counter() - start
        return outputs

    for stage in _ENGINE_STAGES:
        setattr(engine, stage, partial(run, stage, getattr(policy.engine, stage)))
    start = time.perf_counter()
    timed.act_on([observation], [noise])
    whole = time.perf_counter() - start
    return seconds | {"whole": whole, "processor": whole - sum(seconds.values())}
