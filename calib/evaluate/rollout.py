"""Plays episodes side by side, so that the policy answers them in batches."""

from collections import deque
from collections.abc import Generator, Iterable

import numpy as np
import torch

from calib.contracts.observation import Observation
from calib.contracts.simulator import Environment
from calib.evaluate.films import Film
from calib.evaluate.protocol import EpisodeStart, Protocol
from calib.evaluate.success import Outcome
from calib.files.arrays import Array
from calib.policy.policy import Policy


class Rollout:
    """An episode under way."""

    def __init__(self, protocol: Protocol, start: EpisodeStart, environment: Environment) -> None:
        self.start, self.environment, self._protocol = start, environment, protocol
        self._max_steps = protocol.simulator.options.max_steps
        self._generator = torch.Generator().manual_seed(start.seed + protocol.seed)
        self._steps = 0
        self._offsets = list(protocol.processor.frame_offsets)
        self._seen: dict[int, dict[str, Array]] = {}
        """The pictures of each step that a history may still need."""
        self.film = Film(self._max_steps)
        environment.reset(start.seed)

    def observe(self) -> Observation:
        images = self._protocol.look(self.environment)
        self.film.add(self._steps, images.values())
        if self._offsets != [0]:
            images = self._with_history(images)
        return self._protocol.observation(images, self.environment.state(), self.start)

    def noise(self) -> Array | None:
        shape = self._protocol.processor.noise_shape
        return torch.randn(shape, generator=self._generator).numpy() if shape else None

    def execute(self, chunk: Array) -> Outcome | None:
        """The outcome, if the episode ends within this chunk."""
        for action in self._protocol.commands(chunk):
            success = bool(self.environment.step(action))
            self._steps += 1
            if success or self._steps == self._max_steps:
                return self._end(success)
            period = self._protocol.actions_per_chunk
            if any(offset and (self._steps - offset) % period == 0 for offset in self._offsets):
                self._seen[self._steps] = self._protocol.look(self.environment)
        return None

    def _with_history(self, now: dict[str, Array]) -> dict[str, Array]:
        """The first frame stands for the steps before the episode, as it does in training."""
        steps = [max(0, self._steps + offset) for offset in self._offsets]
        self._seen = {step: seen for step, seen in self._seen.items() if step >= min(steps)}
        self._seen[self._steps] = now
        return {camera: np.stack([self._seen[step][camera] for step in steps]) for camera in now}

    def _end(self, success: bool) -> Outcome:
        self.film.add(self._steps, self._protocol.look(self.environment).values(), last=True)
        return Outcome(self.start.task, self.start.seed, success, self._steps)


def play(
    policy: Policy, protocol: Protocol, starts: Iterable[EpisodeStart], batch_size: int
) -> Generator[tuple[Rollout, Outcome], None, None]:
    """Yield each episode as it ends. A next one of the same task reuses its environment."""
    waiting = deque(starts)
    playing: list[Rollout] = []
    opened: list[Environment] = []

    def begin(environment: Environment | None = None) -> None:
        if environment is None:
            opened.append(environment := protocol.simulator.open(waiting[0].task))
        playing.append(Rollout(protocol, waiting.popleft(), environment))

    try:
        while waiting or playing:
            while waiting and len(playing) < batch_size:
                begin()
            batch = list(playing)
            chunks = policy.act_on([r.observe() for r in batch], [r.noise() for r in batch])
            for rollout, chunk in zip(batch, chunks, strict=True):
                if outcome := rollout.execute(chunk):
                    yield rollout, outcome
                    playing.remove(rollout)
                    if waiting and waiting[0].task == outcome.task:
                        begin(rollout.environment)
                    else:
                        opened.remove(rollout.environment)
                        rollout.environment.close()
    finally:
        for environment in opened:
            environment.close()
