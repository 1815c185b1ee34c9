"""The sampler contract: a pure function from episodes and a seed to a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from calib.base.options import Plugin
from calib.contracts.episodes import Episode, Signals


@dataclass(frozen=True, slots=True)
class Pick:
    """An episode and one or more of its steps. Steps are stored indices."""

    episode: int
    steps: tuple[int, ...]
    target_step: int | None = None
    """The keyframe that follows."""
    chain_position: int | None = None
    """How many picks come before this one in its chain of keyframes."""
    terminal: bool | None = None
    """Whether it ends that chain."""

    @property
    def step(self) -> int:
        return self.steps[0]


@dataclass(frozen=True)
class Pool:
    """One dataset, as much as a sampler may know of it."""

    name: str
    episodes: Sequence[Episode]
    usable: Sequence[Sequence[int]]
    """For each episode, the steps at which the model can start a pick; none if it is left out."""
    signals: Callable[[int], Signals]
    fingerprint: str = ""
    quota: int | None = None
    """Its episodes in a mixture."""
    uses_targets: bool = False
    """Whether picks of the same steps give different samples if their targets differ."""
    needs_instruction: bool = False
    """Whether a pick is dropped if its step has no instruction."""


class Sampler(Plugin, ABC):
    @abstractmethod
    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        """The picks of each pool, in any order of episodes."""

    def choose(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        """What a job calls: the plan for the episodes that pass the user's filters."""
        return self.plan(pools, seed)
