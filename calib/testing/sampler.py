"""The promises of a sampler."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calib.base.notices import recording
from calib.contracts.dataset import Dataset, Episode, Signals
from calib.contracts.sampler import Pick, Pool, Sampler
from calib.testing.promises import PluginUnderTest, require

_FRAMES = 7


def check_sampler(
    plugin: type[Sampler] | str, dataset: Dataset | None = None, **options: Any
) -> None:
    """Plans over a made-up mixture, or over `dataset` for a sampler that needs particular data."""
    subject = PluginUnderTest("sampler", plugin, options)
    pools = [_pool_of(dataset)] if dataset else [_made_up("first", 20), _made_up("second", 10)]

    def plan(seed: int = 0, **changes: Any) -> list[list[Pick]]:
        with recording(quiet=True):
            return [list(picks) for picks in subject.build(**changes).choose(pools, seed)]

    with subject.promises("`plan` gives a list of picks for each pool"):
        plans = plan()
        require(len(plans) == len(pools), f"it gave {len(plans)} lists for {len(pools)} pools")
        require(any(plans), "all are empty")
    with subject.promises("each pick starts at a usable step, and stays inside its episode"):
        for each in (plans, plan(seed=1)):
            for pool, picks in zip(pools, each, strict=True):
                _check_picks(pool, picks)
    with subject.promises("no pick is given twice"):
        for picks in plans:
            require(len(set(picks)) == len(picks), f"{len(picks) - len(set(picks))} are repeats")
    with subject.promises("the plan depends on nothing but the pools and the seed"):
        sampler = subject.build()
        with recording(quiet=True):
            again = [list(map(list, sampler.choose(pools, seed))) for seed in (0, 1, 0)]
        require(again[0] == again[2] == plans, "the same seed gave another plan")
    keys = type(subject.options()).model_fields
    if "frames" in keys:
        with subject.promises("sampler.frames gives exactly that many, if they exist"):
            offered, count = (sum(map(len, plan(frames=n))) for n in (-1, _FRAMES))
            require(count == min(offered, _FRAMES), f"frames={_FRAMES} gave {count}")
    if "part" in keys:
        with subject.promises("the calibration part and the holdout share no episode"):
            for sides in zip(plan(part="calibration"), plan(1, part="holdout"), strict=True):
                first, second = ({pick.episode for pick in picks} for picks in sides)
                require(not first & second, f"both have episodes {sorted(first & second)}")


def _check_picks(pool: Pool, picks: Sequence[Pick]) -> None:
    for pick in picks:
        steps = [*pick.steps, *([] if pick.target_step is None else [pick.target_step])]
        is_plain = all(type(number) is int for number in (pick.episode, *steps))
        require(is_plain and isinstance(pick.steps, tuple), f"{pick} must hold a tuple of ints")
        require(pick.episode in range(len(pool.episodes)), f"{pick} is of no episode")
        require(pick.step in pool.usable[pick.episode], f"{pick} is not in pool.usable")
        require(set(steps) <= set(pool.episodes[pick.episode].steps), f"{pick} has an unused step")


def _pool_of(dataset: Dataset) -> Pool:
    usable = [episode.steps for episode in dataset.episodes]
    fingerprint = dataset.index.fingerprint
    return Pool(dataset.name, dataset.episodes, usable, dataset.trajectory, fingerprint)


def _made_up(name: str, count: int) -> Pool:
    """A pool with the hard cases: idle steps, unusable last steps, and an excluded episode."""
    episodes = [
        Episode(f"task {n % 2}", 60 + n, f"episode {n}", idle=(0, 1, 2, 30) if n % 3 else ())
        for n in range(count)
    ]

    def signals(number: int) -> Signals:
        episode, random = episodes[number], np.random.default_rng(number)
        step = np.array(episode.steps)
        action = random.normal(0, 0.1, (len(step), 7))
        return Signals(
            step,
            [episode.task] * len(step),
            state=action.cumsum(0),
            action=action,
            time=step / 10,
            pose=action.cumsum(0)[:, None, :6],
            gripper=(step // 9 % 2)[:, None].astype(float),
            joint_velocities=action * 10,
        )

    usable = [() if n == 1 else episode.steps[:-3] for n, episode in enumerate(episodes)]
    return Pool(name, episodes, usable, signals)
