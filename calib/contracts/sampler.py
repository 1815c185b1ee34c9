"""The sampler contract: a pure function from episodes and a seed to a plan."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import ClassVar

from calib.base.errors import CalibError
from calib.base.options import Options, Plugin
from calib.contracts.episodes import Episode, Signals
from calib.contracts.filters import EpisodeFilter


@dataclass(frozen=True, slots=True)
class Pick:
    """An episode and one or more of its steps. Steps are stored indices."""

    episode: int
    steps: tuple[int, ...]
    target_step: int | None = None
    """The next keyframe, which the model is to predict."""
    chain_position: int | None = None
    """How many picks come before this one in its chain of keyframes."""
    terminal: bool | None = None
    """Whether this pick is the last of its chain."""

    @property
    def step(self) -> int:
        return self.steps[0]


@dataclass(frozen=True)
class Pool:
    """What a sampler may know of one dataset."""

    name: str
    episodes: Sequence[Episode]
    usable: Sequence[Sequence[int]]
    """For each episode, the steps at which a pick can start. An excluded episode has none."""
    signals: Callable[[int], Signals]
    fingerprint: str = ""
    quota: int | None = None
    """How many episodes this dataset contributes to a mixture."""
    uses_targets: bool = False
    """Whether picks of the same steps give different samples if their targets differ."""
    needs_instruction: bool = False
    """Whether a pick is dropped if its step has no instruction."""


class Sampler(Plugin, ABC):
    options: EpisodeFilter
    shared_options: ClassVar[type[Options]] = EpisodeFilter
    """The keys that every sampler of this kind has, besides those that a subclass declares."""

    @classmethod
    def options_class(cls) -> type[Options]:
        return _joined(super().options_class(), cls.shared_options)

    @abstractmethod
    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        """The picks of each pool, in any order of episodes."""

    def open_to(self, pool: Pool) -> list[int]:
        """The episodes that it may pick from, before any filter. Coverage is measured on these."""
        return [episode for episode, steps in enumerate(pool.usable) if steps]

    def choose(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        """Plan over the episodes that pass the user's filters. A job calls this, and not `plan`.

        The other episodes stay in their pool without usable steps, so that no episode changes its
        number or its side of a split.
        """
        filters = self.options
        if not filters.given():
            return self.plan(pools, seed)
        passing = filters.passing([pool.episodes for pool in pools])
        narrowed = {}
        for part, pool in enumerate(pools):
            usable = [steps if n in passing[part] else () for n, steps in enumerate(pool.usable)]
            if any(usable):
                narrowed[part] = replace(pool, usable=usable)
        if not narrowed:
            raise CalibError(
                f"The episodes that pass {filters.given()} are damaged, too short for the model "
                "or without an instruction. Choose others."
            )
        plans = dict(zip(narrowed, self.plan(list(narrowed.values()), seed), strict=True))
        return [
            [pick for pick in plans.get(part, ()) if pick.episode in numbers]
            for part, numbers in enumerate(passing)
        ]


@cache
def _joined(own: type[Options], shared: type[Options]) -> type[Options]:
    if issubclass(own, shared):
        return own
    if issubclass(shared, own):
        return shared
    return type(own.__name__, (own, shared), {"__module__": own.__module__})
