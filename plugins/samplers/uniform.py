"""Steps at equal distances through the whole dataset, from a seeded start."""

from collections.abc import Sequence
from itertools import groupby

import numpy as np

from calib.base.notices import warn
from calib.base.options import ALL, Count
from calib.base.spacing import evenly_spaced
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.plugins.samplers.episodes import SplitOptions, candidates, instructed, shares, shortage

_DEFAULT_FRAMES = 160


class UniformOptions(SplitOptions):
    frames: Count | None = _DEFAULT_FRAMES


class Uniform(Sampler):
    options: UniformOptions

    def open_to(self, pool: Pool) -> list[int]:
        return candidates(pool, self.options)

    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        plans, counts = [], shares(pools, self.options.frames or _DEFAULT_FRAMES)
        for pool, count in zip(pools, counts, strict=True):
            episodes = self.open_to(pool)
            picks = _spread(pool, episodes, count, seed)
            if count != ALL:
                picks = _with_instructions(pool, episodes, picks)
            if len(picks) < count:
                warn(shortage(count, "frames", [pool], len(picks), self.options))
            plans.append(picks)
        return plans


def _spread(pool: Pool, episodes: Sequence[int], count: int, seed: int) -> list[Pick]:
    starts = np.cumsum([0, *(len(pool.usable[episode]) for episode in episodes)])
    total = int(starts[-1])
    count = total if count == ALL else min(count, total)
    offset = np.random.default_rng(seed).integers(total)
    positions = (np.arange(count) * total + offset) // max(count, 1)
    owners = np.searchsorted(starts, positions, side="right") - 1
    return [
        Pick(episodes[owner], (pool.usable[episodes[owner]][position - int(starts[owner])],))
        for owner, position in zip(owners.tolist(), positions.tolist(), strict=True)
    ]


def _with_instructions(pool: Pool, episodes: Sequence[int], picks: list[Pick]) -> list[Pick]:
    """Replace picks without an instruction by other steps, of the same episode if it has enough."""
    kept: dict[int, list[Pick]] = {}

    def fill(episode: int, missing: int) -> int:
        taken = set(kept.setdefault(episode, []))
        every = [Pick(episode, (step,)) for step in pool.usable[episode]]
        added = evenly_spaced([p for p in instructed(pool, every) if p not in taken], missing)
        kept[episode] += added
        return missing - len(added)

    missing = 0
    for episode, group in groupby(picks, key=lambda pick: pick.episode):
        own = list(group)
        kept[episode] = instructed(pool, own)
        if lost := len(own) - len(kept[episode]):
            missing += fill(episode, lost)
    for episode in episodes:
        missing = missing and fill(episode, missing)
    return [pick for e in sorted(kept) for pick in sorted(kept[e], key=lambda pick: pick.step)]
