"""Plays many episodes at once, so that the simulator works while the policy does."""

import math
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor
from contextvars import copy_context
from functools import partial

from calib.contracts.simulator import Environment
from calib.evaluate.rollout import EpisodeStart, Protocol, Rollout
from calib.evaluate.success import Outcome
from calib.files.arrays import Array
from calib.policy.policy import Policy


def play(
    policy: Policy,
    protocol: Protocol,
    starts: Iterable[EpisodeStart],
    at_once: int,
    thread: Executor | None = None,
) -> Generator[tuple[Rollout, Outcome], None, None]:
    """Yield each episode as it ends. A next one of the same task reuses its environment.

    Two halves of the episodes take turns. With a `thread`, the policy answers one half there while
    the other is stepped and rendered here, and the thread is shut down at the end. Timing never
    decides which episodes share a batch.
    """
    waiting, half = deque(starts), math.ceil(at_once / 2)
    opened: dict[int, Environment] = {}  # By identity, since a dataclass may equal another.
    ready: deque[Rollout] = deque()
    asked: deque[tuple[list[Rollout], Callable[[], list[Array]]]] = deque()

    def begin(environment: Environment | None = None) -> None:
        if environment is None:
            environment = protocol.simulator.open(waiting[0].task)
            opened[id(environment)] = environment
        ready.append(Rollout(protocol, waiting.popleft(), environment))

    def ask(batch: list[Rollout]) -> None:
        act = partial(policy.act_on, [r.observe() for r in batch], [r.noise() for r in batch])
        asked.append((batch, thread.submit(copy_context().run, act).result if thread else act))

    try:
        while waiting or opened:
            while waiting and len(opened) < at_once:
                begin()
            while ready:
                ask([ready.popleft() for _ in range(min(half, len(ready)))])
            batch, chunks = asked.popleft()
            for rollout, chunk in zip(batch, chunks(), strict=True):
                if not (outcome := rollout.execute(chunk)):
                    ready.append(rollout)
                    continue
                yield rollout, outcome
                if waiting and waiting[0].task == outcome.task:
                    begin(rollout.environment)
                else:
                    opened.pop(id(rollout.environment)).close()
    finally:
        if thread:  # After an error or Ctrl-C, nobody wants the batch that is next in line.
            thread.shutdown(wait=False, cancel_futures=True)
        for environment in opened.values():
            environment.close()
