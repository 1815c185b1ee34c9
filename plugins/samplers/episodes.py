"""Choosing episodes: the calibration and holdout split, and the balance over tasks."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Literal, TypeVar

import numpy as np
from pydantic import NonNegativeInt

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.base.options import ALL, Count, Options
from calib.contracts.sampler import Pick, Pool, Sampler

T = TypeVar("T")
DEFAULT_EPISODES = 10
_HOLDOUT_EVERY = 5


class SplitOptions(Options):
    part: Literal["all", "calibration", "holdout"] = "all"
    split_seed: NonNegativeInt = 0


class EpisodeOptions(SplitOptions):
    episodes: Count | None = None
    frames_per_episode: Count = ALL


class EpisodeSampler(Sampler):
    """Chooses episodes evenly over tasks. A subclass says which picks an episode offers."""

    options: EpisodeOptions

    @abstractmethod
    def picks(self, pool: Pool, episode: int, seed: int) -> Sequence[Pick]: ...

    def fitting(self, pool: Pool, episodes: list[int]) -> list[int]:
        """Those of the episodes that offer a pick."""
        return episodes

    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        plans = []
        for pool, count in zip(pools, shares(pools, self.options.episodes), strict=True):
            episodes = self.fitting(pool, candidates(pool, self.options))
            offered = (self.picks(pool, e, seed) for e in balanced(pool, episodes, count, seed))
            most = self.options.frames_per_episode
            plans.append([pick for picks in offered for pick in evenly(picks, most)])
        return plans


def candidates(pool: Pool, options: SplitOptions) -> list[int]:
    """The usable episodes on the chosen side of the split."""
    found = [episode for episode, steps in enumerate(pool.usable) if steps]
    if options.part != "all":
        held = holdout([episode.task for episode in pool.episodes], options.split_seed)
        found = [episode for episode in found if (episode in held) == (options.part == "holdout")]
    if not found:
        raise CalibError(
            f"sampler.part={options.part} leaves no usable episode of {pool.name}, which has "
            f"{len(pool.episodes)}. Use sampler.part=all, or another sampler.split_seed."
        )
    return found


def holdout(tasks: Sequence[str], split_seed: int) -> set[int]:
    """A fifth of each task's episodes. It ignores the model, so every model gets the same split."""
    sizes, groups = Counter(tasks), defaultdict(list)
    for episode in np.random.default_rng(split_seed).permutation(len(tasks)).tolist():
        task = tasks[episode]
        groups[task if sizes[task] >= _HOLDOUT_EVERY or not task else None].append(episode)
    held = {e for group in groups.values() for e in group[: round(len(group) / _HOLDOUT_EVERY)]}
    return held or {group[0] for group in list(groups.values())[:1] if len(tasks) > 1}


def balanced(pool: Pool, episodes: Sequence[int], count: int, seed: int) -> list[int]:
    """Deal episodes to the tasks in rounds. A task that runs out drops from later rounds."""
    if count > len(episodes):
        warn(
            f"{count} episodes were asked of {pool.name}; it has {len(episodes)}, so all are used."
        )
    if count == ALL or count >= len(episodes):
        return list(episodes)
    random, by_task = np.random.default_rng(seed), defaultdict(list)
    for episode in random.permutation(episodes).tolist():
        by_task[pool.episodes[episode].task].append(episode)
    turns = dict(zip(sorted(by_task), random.permutation(len(by_task)).tolist(), strict=True))
    dealt = sorted(
        (round_, turns[task], episode)
        for task, group in by_task.items()
        for round_, episode in enumerate(group)
    )
    if short := [task for task in turns if len(by_task[task]) < count // len(turns)]:
        warn(
            f"{len(short)} tasks of {pool.name} have too few episodes for an equal share, "
            f"which goes to the others: {shortlist(map(repr, short), 3)}."
        )
    return sorted(episode for _, _, episode in dealt[:count])


def shares(pools: Sequence[Pool], total: int | None) -> list[int]:
    """Each pool's quota, or its part of `total` in proportion to the quotas."""
    quotas = np.array([pool.quota or DEFAULT_EPISODES for pool in pools])
    if total is None or total == ALL:
        return [total or quota for quota in quotas.tolist()]
    sizes = [len(pool.episodes) for pool in pools]
    quotas = np.where(quotas == ALL, sizes, quotas)
    counts, remainders = np.divmod(quotas * total, quotas.sum())
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    if empty := [pool.name for pool, count in zip(pools, counts, strict=True) if not count]:
        warn(f"A total of {total} leaves nothing for {shortlist(empty)}.")
    return [int(count) for count in counts]


def evenly(items: Sequence[T], most: int) -> Sequence[T]:
    """At most `most` items, evenly spaced from the first to the last; one is the middle one."""
    if most == ALL or len(items) <= most:
        return items
    positions = np.linspace(0, len(items) - 1, most).round() if most > 1 else [len(items) // 2]
    return [items[int(position)] for position in positions]
