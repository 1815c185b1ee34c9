"""How long a policy takes to answer one observation."""

import time
from collections.abc import Sequence
from statistics import median

from calib.contracts.observation import Observation
from calib.files.arrays import Array
from calib.policy.policy import Policy


def latencies(
    policies: Sequence[Policy], observation: Observation, noise: Array | None = None, calls: int = 3
) -> list[float]:
    """Each policy's median seconds over at least `calls` calls, and more while they are quick.

    The policies take turns, so that all meet the same load. The first call of each is not counted,
    since it also picks kernels.
    """

    def seconds(policy: Policy) -> float:
        start = time.perf_counter()
        policy.act_on([observation], [noise])
        return time.perf_counter() - start

    rounds: list[list[float]] = []
    while len(rounds) <= (3 * calls if sum(map(sum, rounds[1:])) < 1.0 else calls):
        rounds.append([seconds(policy) for policy in policies])
    return [median(own) for own in zip(*rounds[1:], strict=True)]
