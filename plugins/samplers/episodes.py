"""Chooses episodes: it splits off the holdout, and balances the rest over tasks."""

from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt

from calib.base.errors import CalibError, shortlist
from calib.base.notices import log, warn
from calib.base.options import ALL, Count, Options
from calib.base.spacing import evenly_spaced
from calib.contracts.filters import EpisodeFilter
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.plugins.samplers.frames import Dealer, deal, shuffled_by_task

DEFAULT_EPISODES = 10
_HOLDOUT_EVERY = 5
_PARTS = {"calibration": "calibration part", "holdout": "holdout"}


def _no_list(value: object) -> object:
    if isinstance(value, list) or (isinstance(value, str) and "-" in value[1:]):
        raise ValueError("it is a count; choose episodes by number with sampler.only_episodes")
    return value


class SplitOptions(EpisodeFilter):
    part: Literal["all", "calibration", "holdout"] = "all"
    split_seed: NonNegativeInt = 0


class EpisodeOptions(SplitOptions):
    frames: Count | None = None
    episodes: Annotated[Count | None, BeforeValidator(_no_list)] = None
    frames_per_episode: Count = ALL

    def identity(self) -> dict[str, Any]:
        overruled = ("episodes", "frames_per_episode") if self.frames else ()
        return {key: value for key, value in super().identity().items() if key not in overruled}


class EpisodeSampler(Sampler):
    """Chooses episodes evenly over tasks. A subclass says which picks an episode offers."""

    options: EpisodeOptions
    shared_options: ClassVar[type[Options]] = EpisodeOptions
    more_picks: ClassVar[str] = ""
    """A sentence that tells a user who asked for too many picks how to get more."""

    @abstractmethod
    def picks(self, pool: Pool, episode: int, seed: int) -> Sequence[Pick]: ...

    def fitting(self, pool: Pool, episodes: list[int]) -> list[int]:
        """Keep only the episodes that can offer a pick."""
        return episodes

    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        if frames := self.options.frames:
            return self._by_frames(pools, frames, seed)
        total = self.options.episodes
        if total is None and self.options.only_episodes:
            total = ALL
        counts = shares(pools, total)
        return [self._by_episodes(*pair, seed) for pair in zip(pools, counts, strict=True)]

    def _by_frames(self, pools: Sequence[Pool], frames: int, seed: int) -> list[list[Pick]]:
        dealers = [Dealer(pool, self.open_to(pool), self.picks, seed) for pool in pools]
        plans = deal(dealers, _weights(pools), None if frames == ALL else frames)
        if (found := sum(map(len, plans))) < frames:
            said = shortage(frames, "frames", pools, found, self.options)
            warn(f"{said} {self.more_picks}".strip())
        elif frames != ALL:
            _warn_of_empty(pools, list(map(len, plans)), frames)
        return plans

    def _by_episodes(self, pool: Pool, count: int, seed: int) -> list[Pick]:
        episodes, options = self.open_to(pool), self.options
        if count > len(episodes):
            # A shortage is no fault in a holdout, or where a filter leaves fewer than the default.
            is_holdout = options.part == "holdout" and count <= len(pool.episodes)
            say = log.info if is_holdout or (options.episodes is None and options.given()) else warn
            say(shortage(count, "episodes", [pool], len(episodes), options))
        offered = (self.picks(pool, e, seed) for e in balanced(pool, episodes, count, seed))
        return [p for picks in offered for p in evenly_spaced(picks, options.frames_per_episode)]

    def open_to(self, pool: Pool) -> list[int]:
        return self.fitting(pool, candidates(pool, self.options))


def shortage(
    asked: int, unit: str, pools: Sequence[Pool], found: int, options: SplitOptions
) -> str:
    """The message for when fewer episodes or frames exist than were asked for."""
    one = len(pools) == 1
    if part := _PARTS.get(options.part):
        has = f"its {part} has" if one else f"their {part}s have"
    else:
        has = "it has" if one else "they have"
    filters = options.given()
    return (
        f"{asked} {unit} were asked of {shortlist(pool.name for pool in pools)}; {has} {found} "
        f"to choose from{f' with {filters}' if filters else ''}, so all are used."
    )


def candidates(pool: Pool, options: SplitOptions) -> list[int]:
    """The usable episodes on the chosen side of the split."""
    found = [episode for episode, steps in enumerate(pool.usable) if steps]
    if options.part != "all":
        held = holdout([episode.task for episode in pool.episodes], options.split_seed)
        found = [episode for episode in found if (episode in held) == (options.part == "holdout")]
    if not found:
        filters = options.given()
        raise CalibError(
            f"sampler.part={options.part}{f' with {filters}' if filters else ''} leaves no usable "
            f"episode of {pool.name}, which has {len(pool.episodes)}. Use sampler.part=all, or "
            "another sampler.split_seed."
        )
    return found


def holdout(tasks: Sequence[str], split_seed: int) -> set[int]:
    """The held-out episodes: a fifth of each task's, with small tasks pooled, for any model."""
    sizes, groups = Counter(tasks), defaultdict(list)
    for episode in np.random.default_rng(split_seed).permutation(len(tasks)).tolist():
        task = tasks[episode]
        groups[task if sizes[task] >= _HOLDOUT_EVERY or not task else None].append(episode)
    held = {e for group in groups.values() for e in group[: round(len(group) / _HOLDOUT_EVERY)]}
    return held or {group[0] for group in list(groups.values())[:1] if len(tasks) > 1}


def balanced(pool: Pool, episodes: Sequence[int], count: int, seed: int) -> list[int]:
    """Deal episodes to the tasks in rounds. A task that runs out drops from later rounds."""
    if count == ALL or count >= len(episodes):
        return list(episodes)
    random = np.random.default_rng(seed)
    by_task = shuffled_by_task(pool, episodes, random)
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
    if total is None or total == ALL:
        return [total or pool.quota or DEFAULT_EPISODES for pool in pools]
    weights = np.array(_weights(pools))
    counts, remainders = np.divmod(weights * total, weights.sum())
    counts[np.argsort(-remainders, kind="stable")[: total - counts.sum()]] += 1
    _warn_of_empty(pools, counts.tolist(), total)
    return [int(count) for count in counts]


def _weights(pools: Sequence[Pool]) -> list[int]:
    return [len(p.episodes) if p.quota == ALL else p.quota or DEFAULT_EPISODES for p in pools]


def _warn_of_empty(pools: Sequence[Pool], counts: Sequence[int], total: int) -> None:
    if empty := [pool.name for pool, count in zip(pools, counts, strict=True) if not count]:
        warn(f"A total of {total} leaves nothing for {shortlist(empty)}.")
