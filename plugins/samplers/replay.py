"""Repeats exactly the picks of an earlier set."""

from collections import defaultdict
from collections.abc import Sequence

import calib
from calib.base.errors import CalibError
from calib.contracts.filters import EpisodeFilter, name_tasks
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.sets.frames import pick_of


class ReplayOptions(EpisodeFilter):
    locations = frozenset({"source"})

    source: str | None = None


class Replay(Sampler):
    options: ReplayOptions

    def __init__(self, options: ReplayOptions) -> None:
        super().__init__(options)
        if options.source is None:
            raise CalibError("sampler=replay needs the set to repeat. Add sampler.source=SET.")
        source = calib.load(options.source)
        self._datasets = source.provenance.get("datasets", [])
        if not self._datasets:
            raise CalibError(f"{options.source} does not record its picks. Use a set from calib.")
        self._picks: dict[str, list[Pick]] = defaultdict(list)
        for row in source.frames.to_pylist():
            self._picks[row["dataset"]].append(pick_of(row))

    def choose(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        """The filters act on the picks, since every dataset of the set must stay among the
        pools."""
        return self.plan(pools, seed)

    def plan(self, pools: Sequence[Pool], seed: int) -> list[list[Pick]]:
        recorded = list(zip(pools, self._recorded(pools), strict=True))
        passing = self.options.passing([pool.episodes for pool in pools])
        plans = [
            [_checked(pick, pool) for pick in picks if pick.episode in numbers]
            for (pool, picks), numbers in zip(recorded, passing, strict=True)
        ]
        if not any(plans):
            tasks = {pool.episodes[pick.episode].task for pool, picks in recorded for pick in picks}
            raise CalibError(
                f"No frame of {self.options.source} passes {self.options.given()}. "
                + name_tasks(tasks)
            )
        return plans

    def _recorded(self, pools: Sequence[Pool]) -> list[list[Pick]]:
        plans: list[list[Pick]] = [[] for _ in pools]
        for dataset in self._datasets:
            same = [i for i, pool in enumerate(pools) if pool.fingerprint == dataset["fingerprint"]]
            if not same:
                raise CalibError(
                    f"The dataset has changed, or is another one: {self.options.source} was made "
                    f"from {dataset['location']} (split {dataset['split']}), and no dataset of "
                    "this job has its fingerprint. Give the data from the same place, "
                    "or use another sampler."
                )
            part = max(same, key=lambda i: pools[i].name == dataset["name"])
            plans[part] += self._picks[dataset["name"]]
        return plans


def _checked(pick: Pick, pool: Pool) -> Pick:
    if pick.step not in pool.usable[pick.episode]:
        raise CalibError(
            f"This model cannot use step {pick.step} of episode {pick.episode} of {pool.name}. "
            "Set model.pad_tail=true or dataset.instruction if that is the cause; otherwise make "
            "this model's set first and replay it for the other."
        )
    return pick
