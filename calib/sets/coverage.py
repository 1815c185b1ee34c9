"""Measures how well a set's picks represent a dataset, from its signals alone."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from calib.base.errors import DamagedDataError
from calib.base.notices import recording
from calib.base.spacing import evenly_spaced
from calib.contracts.dataset import Dataset, Signal
from calib.contracts.episodes import Signals
from calib.contracts.sampler import Pool, Sampler
from calib.files.arrays import Array
from calib.sets.metadata import Coverage

EPISODES_COMPARED = 100
NEAR = 0.1
"""Steps closer than this many standard deviations look alike, as benchmarks/advice.py shows."""
BANDS = 20
SIGNALS: tuple[Signal, ...] = ("state", "action")


@dataclass(frozen=True)
class ColumnCoverage:
    """One column of a signal: its values at the dataset's steps, and at the set's."""

    name: str
    whole: Array
    sampled: Array

    @property
    def varies(self) -> bool:
        return bool(np.ptp(self.whole) > 1e-9)

    @cached_property
    def coverage(self) -> float:
        """The share of steps whose band has a pick, where the bands are `BANDS` quantiles."""
        edges = np.quantile(self.whole, np.linspace(0, 1, BANDS + 1)[1:-1])
        whole, sampled = (np.searchsorted(edges, values) for values in (self.whole, self.sampled))
        return float(np.isin(whole, sampled).mean())


class Survey:
    """Compares a set's picks from one dataset with the episodes that they could have come from."""

    def __init__(
        self, dataset: Dataset, picks: Iterable[tuple[int, int]], usable: Mapping[int, int]
    ) -> None:
        """`picks` has each sample's episode and step. `usable` has each episode's usable length."""
        steps: dict[int, list[int]] = defaultdict(list)
        for episode, step in picks:
            steps[episode].append(step)
        episodes = sorted({*usable, *steps})
        self.name, self.frames = dataset.name, sum(map(len, steps.values()))
        self.episodes, self.possible_episodes = len(steps), len(episodes)
        self.possible_frames = sum(usable.values())
        self.tasks = {dataset.episodes[episode].task for episode in episodes} - {""}
        self.missing_tasks = self.tasks - {dataset.episodes[episode].task for episode in steps}

        on_disk = evenly_spaced(list(filter(dataset.is_on_disk, episodes)), EPISODES_COMPARED)
        picked = evenly_spaced(sorted(steps), EPISODES_COMPARED)
        read = _trajectories(dataset, sorted({*on_disk, *picked}))
        self._whole = [read[episode] for episode in on_disk if episode in read]
        self._picked = [
            read[episode].select([read[episode].row(step) for step in sorted(steps[episode])])
            for episode in picked
            if episode in read
        ]
        self.instructions = self.tasks.union(*(s.task for s in read.values())) - {""}
        """The instructions of all steps that were read. `tasks` has only each episode's first."""
        self.dimensions = {signal: self._dimensions(dataset, signal) for signal in SIGNALS}

    def coverage(self, signal: Signal) -> float | None:
        """The mean coverage of the signal's columns that vary, or None if none does."""
        shares = [dimension.coverage for dimension in self.dimensions[signal] if dimension.varies]
        return float(np.mean(shares)) if shares else None

    @cached_property
    def duplicates(self) -> float:
        """The share of picks that lie `NEAR` the last distinct one of their episode."""
        repeated = total = 0
        for places in map(self.places, self._picked):
            last, total = places[0], total + len(places)
            for place in places[1:]:
                if np.linalg.norm(place - last) < NEAR:
                    repeated += 1
                else:
                    last = place
        return repeated / max(total, 1)

    def places(self, signals: Signals) -> Array:
        """A point for each step, scaled so that a distance is an RMS in standard deviations.

        The points come from the state, or else the action, or else the step's number.
        """
        for signal, dimensions in self.dimensions.items():
            values, varying = getattr(signals, signal), [d.varies for d in dimensions]
            if any(varying) and values is not None and values.shape[1] == len(varying):
                spread = np.array([d.whole.std() for d in dimensions if d.varies])
                return np.asarray(values[:, varying] / spread / np.sqrt(len(spread)))
        steps = np.concatenate([signals.step, *(episode.step for episode in self._whole)])
        return np.asarray(signals.step[:, None] / (steps.std() or 1))

    def _dimensions(self, dataset: Dataset, signal: Signal) -> list[ColumnCoverage]:
        names = dataset.names(signal)
        whole, sampled = (_joined(part, signal, len(names)) for part in (self._whole, self._picked))
        if not (len(whole) and len(sampled)):
            return []
        return [ColumnCoverage(*column) for column in zip(names, whole.T, sampled.T, strict=True)]


def survey_set(
    rows: Sequence[Mapping[str, Any]],
    datasets: Sequence[Dataset],
    pools: Sequence[Pool],
    sampler: Sampler | None,
) -> list[Survey]:
    """Survey each dataset, given the rows of the frames table. Filtered episodes do not count."""
    passing = [set(range(len(pool.episodes))) for pool in pools]
    if sampler:
        passing = sampler.options.passing([pool.episodes for pool in pools])
    surveys = []
    for dataset, pool, episodes in zip(datasets, pools, passing, strict=True):
        if sampler and any(pool.usable[episode] for episode in episodes):
            with recording(quiet=True):  # The sampler has warned already, while planning.
                episodes.intersection_update(sampler.open_to(pool))
        picks = ((row["episode"], row["step"]) for row in rows if row["dataset"] == pool.name)
        usable = {
            episode: len(pool.usable[episode]) for episode in episodes if pool.usable[episode]
        }
        surveys.append(Survey(dataset, picks, usable))
    return surveys


def summarise(surveys: Sequence[Survey], tasks: Iterable[tuple[str, str]]) -> Coverage:
    """Average the surveys, weighted by frames. `tasks` has each frame's dataset and instruction."""
    taken = {(dataset, text) for dataset, text in tasks if text}
    possible = taken | {(survey.name, text) for survey in surveys for text in survey.instructions}

    def mean(shares: Iterable[float | None]) -> float | None:
        known = [(x, s.frames) for x, s in zip(shares, surveys, strict=True) if x is not None]
        total = sum(frames for _, frames in known)
        return round(sum(share * frames for share, frames in known) / total, 4) if total else None

    return Coverage(
        tasks=len(taken),
        possible_tasks=len(possible),
        state=mean(survey.coverage("state") for survey in surveys),
        action=mean(survey.coverage("action") for survey in surveys),
        duplicates=mean(survey.duplicates for survey in surveys),
    )


def _trajectories(dataset: Dataset, episodes: Iterable[int]) -> dict[int, Signals]:
    read = {}
    for episode in episodes:
        with suppress(DamagedDataError):  # Damage outside the set is no error.
            read[episode] = dataset.trajectory(episode)
    return read


def _joined(episodes: Iterable[Signals], signal: Signal, width: int) -> Array:
    found = (getattr(signals, signal) for signals in episodes)
    alike = [values for values in found if values is not None and values.shape[1] == width]
    return np.concatenate([np.empty((0, width)), *alike])
