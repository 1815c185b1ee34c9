"""The figures behind `<name>_report.html`, which W&B gets too."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from calib.base.errors import DamagedDataError
from calib.contracts.dataset import Dataset
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.report.findings import Findings
from calib.report.pages import render

if TYPE_CHECKING:
    from calib.job.job import Job

T = TypeVar("T")
_EPISODES_COMPARED = 100
_EPISODES_DRAWN = 24
_DIMENSIONS_DRAWN = 16
_BINS = 24


@dataclass(frozen=True)
class ActionSpread:
    """One action dimension: the share of steps in each bin, in the dataset and in the set."""

    dataset: str
    dimension: int
    low: float
    high: float
    whole: list[float]
    sampled: list[float]

    @property
    def overlap(self) -> float:
        return float(np.minimum(self.whole, self.sampled).sum())


@dataclass(frozen=True)
class Timeline:
    dataset: str
    episode: int
    task: str
    length: int
    picks: Sequence[Pick]
    closed: list[tuple[int, int]]
    """The stretches of steps in which a gripper is closed."""


class SetReport:
    def __init__(self, job: "Job", about: Mapping[str, Any], findings: Findings) -> None:
        self.job, self.about, self.findings = job, about, findings
        self._picks: dict[tuple[int, int], list[Pick]] = defaultdict(list)
        for item in job.plan:
            self._picks[item.part, item.pick.episode].append(item.pick)

    def html(self) -> str:
        job = self.job
        picked = {(p, job.feeds[p].dataset.episodes[episode].task) for p, episode in self._picks}
        known = {(p, e.task) for p, feed in enumerate(job.feeds) for e in feed.dataset.episodes}
        return render(
            "set.html",
            name=job.settings.name,
            about=self.about,
            frames=len(job.plan),
            episodes=(len(self._picks), sum(len(feed.dataset.episodes) for feed in job.feeds)),
            coverage=tuple(sum(1 for _, task in tasks if task) for tasks in (picked, known)),
            tasks=job.plan.tasks(),
            lengths=sorted(Counter(filter(None, self.findings.seq_len)).items()),
            composition=self.composition,
            thumbnails=self.thumbnails,
            actions=self.actions,
            timelines=list(self._timelines()),
            episodes_compared=_EPISODES_COMPARED,
        )

    @cached_property
    def composition(self) -> dict[str, float]:
        """The mean number of rows of each kind."""
        rows = self.findings.counted("rows")
        return {kind: rows[kind] / len(self.job.plan) for kind in sorted(rows)}

    @cached_property
    def thumbnails(self) -> list[tuple[str, Pick, list[str]]]:
        plan, found = self.job.plan, sorted(self.findings.thumbnails.items())
        return [(plan[index].task, plan[index].pick, images) for index, images in found]

    @cached_property
    def actions(self) -> list[ActionSpread]:
        spreads: list[ActionSpread] = []
        for part, feed in enumerate(self.job.feeds):
            dataset = feed.dataset
            picked = _spaced([e for p, e in self._picks if p == part], _EPISODES_COMPARED)
            on_disk = [e for e in range(len(dataset.episodes)) if dataset.is_on_disk(e)]
            whole = _actions(dataset, dict.fromkeys(_spaced(on_disk, _EPISODES_COMPARED)))
            sampled = _actions(dataset, {e: self._picks[part, e] for e in picked})
            if whole is not None and sampled is not None:
                columns = range(min(whole.shape[1], _DIMENSIONS_DRAWN))
                spreads += [_spread(dataset.name, c, whole[:, c], sampled[:, c]) for c in columns]
        return spreads

    def _timelines(self) -> Iterator[Timeline]:
        for part, episode in _spaced(list(self._picks), _EPISODES_DRAWN):
            dataset = self.job.feeds[part].dataset
            listed, gripper = dataset.episodes[episode], dataset.signals(episode).gripper
            closed = [] if gripper is None else (gripper < 0.5).any(axis=1)
            edges = np.flatnonzero(np.diff(closed, prepend=0, append=0)).tolist()
            stretches = list(zip(edges[::2], edges[1::2], strict=True))
            picks = _spaced(self._picks[part, episode], 300)
            yield Timeline(dataset.name, episode, listed.task, listed.length, picks, stretches)


def _spaced(items: Sequence[T], most: int) -> list[T]:
    positions = np.linspace(0, len(items) - 1, min(most, len(items))).round().astype(int)
    return [items[position] for position in positions]


def _actions(dataset: Dataset, picks: Mapping[int, Sequence[Pick] | None]) -> Array | None:
    """The stored actions of some episodes: at their picks, or at every step for None."""
    found = []
    for episode, chosen in picks.items():
        with suppress(DamagedDataError):  # Damage outside the set is not the report's business.
            signals = dataset.trajectory(episode)
            if signals.action is not None:
                rows = [signals.row(pick.step) for pick in chosen] if chosen else slice(None)
                found.append(signals.action[rows])
    alike = [actions for actions in found if actions.shape[1] == found[0].shape[1]]
    return np.concatenate(alike).astype(np.float64) if alike else None


def _spread(dataset: str, dimension: int, whole: Array, sampled: Array) -> ActionSpread:
    low, high = np.quantile(whole, [0.005, 0.995]).tolist()
    span = (low, high) if high - low > 1e-9 else (low - 1, high + 1)

    def shares(values: Array) -> list[float]:
        counts, _ = np.histogram(np.clip(values, *span), _BINS, span)
        return [count / len(values) for count in counts.tolist()]

    return ActionSpread(dataset, dimension, *span, shares(whole), shares(sampled))
