"""Chooses an exact number of picks, spread over tasks, then episodes, then each motion."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

import numpy as np

from calib.base.errors import shortlist
from calib.base.notices import log
from calib.contracts.sampler import Pick, Pool

T = TypeVar("T")
Offer = Callable[[Pool, int, int], Sequence[Pick]]  # As `EpisodeSampler.picks`.
_GOLDEN = (5**0.5 - 1) / 2  # Any number of this ratio's multiples, modulo 1, are evenly spread.


class Dealer:
    """Hands out one pool's picks one by one, and reads an episode only when its turn comes."""

    def __init__(self, pool: Pool, episodes: Sequence[int], offer: Offer, seed: int) -> None:
        self._pool, self._offer, self._seed = pool, offer, seed
        self._offered: dict[int, dict[bool, list[Pick]]] = {}
        self._taken: Counter[tuple[int, bool]] = Counter()
        random = np.random.default_rng(seed)
        by_task = shuffled_by_task(pool, episodes, random)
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
        for slot in in_turns([self._of_task(episodes) for episodes in self._tasks]):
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
            in_turns([self._slots(episode, is_inner) for episode in episodes])
            for is_inner in (True, False)
        )

    def _slots(self, episode: int, is_inner: bool) -> Iterator[tuple[int, bool]]:
        if episode not in self._offered:
            first, last = self._pool.usable[episode][0], self._pool.episodes[episode].steps[-1]
            self._offered[episode] = {True: [], False: []}
            for pick in instructed(self._pool, self._offer(self._pool, episode, self._seed)):
                self._offered[episode][first < pick.step and pick.steps[-1] < last].append(pick)
        yield from [(episode, is_inner)] * len(self._offered[episode][is_inner])


def deal(dealers: Sequence[Dealer], weights: Sequence[int], total: int | None) -> list[list[Pick]]:
    """Deal `total` picks, or all, by weight. The other dealers make up for one that runs out."""
    dealt = sum(1 for _ in islice(in_turns([d.turns() for d in dealers], weights), total))
    for dealer in dealers if dealt == total else ():
        dealer.note_short_tasks()
    return [dealer.picks() for dealer in dealers]


def in_turns(sources: Sequence[Iterator[T]], weights: Sequence[int] = ()) -> Iterator[T]:
    """Items from each source in proportion to its weight. A source that runs out drops out."""
    weights = weights or [1] * len(sources)
    due = sorted((1 / weight, index, 0) for index, weight in enumerate(weights))
    while due:
        _, index, taken = heapq.heappop(due)
        for item in islice(sources[index], 1):
            yield item
            heapq.heappush(due, ((2 * taken + 3) / weights[index], index, taken + 1))


def shuffled_by_task(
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
