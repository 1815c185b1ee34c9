"""Chooses episodes and frames: it splits off the holdout, and spreads the rest over the tasks."""

import heapq
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

import numpy as np
from pydantic import BeforeValidator, NonNegativeInt

from calib.base.errors import CalibError, shortlist
from calib.base.notices import log, warn
from calib.base.options import ALL, Count, Options
from calib.base.spacing import evenly_spaced
from calib.contracts.filters import EpisodeFilter
from calib.contracts.sampler import Pick, Pool, Sampler

DEFAULT_EPISODES = 10
_HOLDOUT_EVERY = 5
_PARTS = {"calibration": "calibration part", "holdout": "holdout"}
T = TypeVar("T")
Offer = Callable[[Pool, int, int], Sequence[Pick]]  # As `EpisodeSampler.picks`.
_GOLDEN = (5**0.5 - 1) / 2  # Any number of this ratio's multiples, modulo 1, are evenly spread.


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
        dealers = [_Dealer(pool, self.open_to(pool), self.picks, seed) for pool in pools]
        plans = _deal(dealers, _weights(pools), None if frames == ALL else frames)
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
    by_task = _shuffled_by_task(pool, episodes, random)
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


class _Dealer:
    """Hands out one pool's picks one by one, and reads an episode only when its turn comes."""

    def __init__(self, pool: Pool, episodes: Sequence[int], offer: Offer, seed: int) -> None:
        self._pool, self._offer, self._seed = pool, offer, seed
        self._offered: dict[int, dict[bool, list[Pick]]] = {}
        self._taken: Counter[tuple[int, bool]] = Counter()
        random = np.random.default_rng(seed)
        by_task = _shuffled_by_task(pool, episodes, random)
        self._tasks = [by_task[task] for task in sorted(by_task)]
        random.shuffle(self._tasks)
        # Each episode starts at another phase, so that together they cover the whole motion.
        self._phases = {
            episode: (start + rank * _GOLDEN) % 1
            for group, start in zip(self._tasks, random.random(len(self._tasks)), strict=True)
            for rank, episode in enumerate(group)
        }

    def turns(self) -> Iterator[None]:
        """An iterator that adds one pick to `picks` at each step, until none is left."""
        for slot in _in_turns([self._of_task(episodes) for episodes in self._tasks]):
            self._taken[slot] += 1
            yield None

    def picks(self) -> list[Pick]:
        chosen = []
        for (episode, is_inner), count in self._taken.items():
            offered, phase = self._offered[episode][is_inner], self._phases[episode]
            start = int(phase * len(offered))
            chosen += [offered[(n * len(offered) + start) // count] for n in range(count)]
        return sorted(chosen, key=lambda pick: (pick.episode, pick.steps))

    def note_short_tasks(self) -> None:
        counts = {self._pool.episodes[episodes[0]].task: 0 for episodes in self._tasks}
        for (episode, _), count in self._taken.items():
            counts[self._pool.episodes[episode].task] += count
        most = max(counts.values())
        if short := sorted(task for task, count in counts.items() if count < most - 1):
            log.info(
                "%s: tasks with too few frames for an equal share give all they have: %s.",
                self._pool.name,
                shortlist(map(repr, short), 3),
            )

    def _of_task(self, episodes: Sequence[int]) -> Iterator[tuple[int, bool]]:
        """Take turns over a task's episodes. Their first and last steps come after all others."""
        return chain.from_iterable(
            _in_turns([self._slots(episode, is_inner) for episode in episodes])
            for is_inner in (True, False)
        )

    def _slots(self, episode: int, is_inner: bool) -> Iterator[tuple[int, bool]]:
        if episode not in self._offered:
            first, last = self._pool.usable[episode][0], self._pool.episodes[episode].steps[-1]
            self._offered[episode] = {True: [], False: []}
            for pick in instructed(self._pool, self._offer(self._pool, episode, self._seed)):
                self._offered[episode][first < pick.step and pick.steps[-1] < last].append(pick)
        yield from [(episode, is_inner)] * len(self._offered[episode][is_inner])


def _deal(
    dealers: Sequence[_Dealer], weights: Sequence[int], total: int | None
) -> list[list[Pick]]:
    """Deal `total` picks, or all, by weight. The other dealers make up for one that runs out."""
    dealt = sum(1 for _ in islice(_in_turns([d.turns() for d in dealers], weights), total))
    for dealer in dealers if dealt == total else ():
        dealer.note_short_tasks()
    return [dealer.picks() for dealer in dealers]


def _in_turns(sources: Sequence[Iterator[T]], weights: Sequence[int] = ()) -> Iterator[T]:
    """Items from each source in proportion to its weight. A source that runs out drops out."""
    weights = weights or [1] * len(sources)
    due = sorted((1 / weight, index, 0) for index, weight in enumerate(weights))
    while due:
        _, index, taken = heapq.heappop(due)
        for item in islice(sources[index], 1):
            yield item
            heapq.heappush(due, ((2 * taken + 3) / weights[index], index, taken + 1))


def _shuffled_by_task(
    pool: Pool, episodes: Sequence[int], random: np.random.Generator
) -> dict[str, list[int]]:
    by_task = defaultdict(list)
    for episode in random.permutation(episodes).tolist():
        by_task[pool.episodes[episode].task].append(episode)
    return by_task


def instructed(pool: Pool, picks: Sequence[Pick]) -> list[Pick]:
    """Drop those of one episode's picks that lack an instruction which the model needs."""
    if not (pool.needs_instruction and picks):
        return list(picks)
    signals = pool.signals(picks[0].episode)
    steps = {step for step, task in zip(signals.step.tolist(), signals.task, strict=True) if task}
    return [pick for pick in picks if pick.step in steps]
