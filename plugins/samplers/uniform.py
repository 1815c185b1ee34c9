"""Steps at equal distances through the whole dataset, from a seeded start."""

from collections.abc import Sequence

import numpy as np

from calib.base.notices import warn
from calib.base.options import ALL, Count
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.plugins.samplers.episodes import SplitOptions, candidates, shares


class UniformOptions(SplitOptions):
    frames: Count = 160


class Uniform(Sampler):
    options: UniformOptions

    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        counts = shares(pools, self.options.frames)
        return [self._spread(pool, count, seed) for pool, count in zip(pools, counts, strict=True)]

    def _spread(self, pool: Pool, count: int, seed: int) -> list[Pick]:
        episodes = candidates(pool, self.options)
        starts = np.cumsum([0, *(len(pool.usable[episode]) for episode in episodes)])
        total = int(starts[-1])
        if count > total:
            warn(f"{count} frames were asked of {pool.name}; it has {total}, so all are used.")
        count = total if count == ALL else min(count, total)
        offset = np.random.default_rng(seed).integers(total)
        positions = (np.arange(count) * total + offset) // max(count, 1)
        owners = np.searchsorted(starts, positions, side="right") - 1
        return [
            Pick(episodes[owner], (pool.usable[episodes[owner]][position - int(starts[owner])],))
            for owner, position in zip(owners.tolist(), positions.tolist(), strict=True)
        ]
