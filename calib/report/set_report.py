"""The figures behind `<name>_report.html`, which W&B gets too."""

import html
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from calib.base.spacing import evenly_spaced
from calib.contracts.dataset import Dataset
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.report.advice import SHARE_OF_CHANCE, coverage_by_chance
from calib.report.pages import render
from calib.sets.coverage import EPISODES_COMPARED, ColumnCoverage, Survey
from calib.sets.frames import count_tasks, pick_of
from calib.sets.metadata import Origin

Thumbnails = tuple[str, int, int, list[str]]
"""A sample's task, episode and step, and base64 JPEGs of what the model saw."""
SAMPLES_PICTURED = 12
_PICKS_DRAWN = 300
_EPISODES_DRAWN = 24
_DIMENSIONS_DRAWN = 16
_BINS = 24


@dataclass(frozen=True)
class Spread:
    """One dimension of a signal: the share of steps in each bin, in the dataset and in the set."""

    dataset: str
    signal: str
    dimension: str
    low: float
    high: float
    whole: list[float]
    sampled: list[float]
    coverage: float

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
    def __init__(
        self,
        name: str,
        origin: Origin,
        frames: pa.Table,
        rows: Mapping[str, int],
        thumbnails: Sequence[Thumbnails],
        datasets: Sequence[Dataset] = (),
        surveys: Sequence[Survey] = (),
    ) -> None:
        """`rows` counts the set's rows of each kind. A merged set has no `datasets` to survey."""
        self.name, self.origin, self.frames, self.thumbnails = name, origin, frames, thumbnails
        self.composition = {kind: rows[kind] / len(frames) for kind in sorted(rows)}
        """The mean number of rows of each kind."""
        self.spreads = [
            _spread(survey.name, signal, dimension)
            for survey in surveys
            for signal, dimensions in survey.dimensions.items()
            for dimension in dimensions[:_DIMENSIONS_DRAWN]
        ]
        self._datasets = {dataset.name: dataset for dataset in datasets}
        self._picks: dict[tuple[str, int], list[Pick]] = defaultdict(list)
        self._tasks: dict[tuple[str, int], str] = {}
        for row in frames.to_pylist():
            if row["episode"] is not None:  # The original script records no picks.
                self._picks[row["dataset"], row["episode"]].append(pick_of(row))
                self._tasks.setdefault((row["dataset"], row["episode"]), row["task"])

    def html(self) -> str:
        all_episodes = sum(d.total_episodes for d in self.origin.provenance.datasets)
        columns = (self.frames[key].to_pylist() for key in ("dataset", "task", "episode"))
        return render(
            "set.html",
            name=self.name,
            about=self.origin,
            frames=len(self.frames),
            episodes=(len(self._picks), all_episodes),
            tasks=count_tasks(zip(*columns, strict=True)),
            lengths=sorted(Counter(filter(None, self.frames["seq_len"].to_pylist())).items()),
            composition=self.composition,
            thumbnails=self.thumbnails,
            spreads=self.spreads,
            timelines=list(self._timelines()),
            by_chance=coverage_by_chance(self.frames["dataset"].to_pylist()),
            share_of_chance=SHARE_OF_CHANCE,
            episodes_compared=EPISODES_COMPARED,
        )

    def _timelines(self) -> Iterator[Timeline]:
        records = {dataset.name: dataset for dataset in self.origin.provenance.datasets}
        for name, episode in evenly_spaced(list(self._picks), _EPISODES_DRAWN):
            if name not in records:
                continue
            dataset, length = self._datasets.get(name), records[name].episodes[str(episode)].length
            gripper = dataset.signals(episode).gripper if dataset else None
            closed = np.zeros(0) if gripper is None else (gripper < 0.5).any(axis=1)
            edges = np.flatnonzero(np.diff(closed, prepend=0, append=0)).tolist()
            stretches = list(zip(edges[::2], edges[1::2], strict=True))
            picks = evenly_spaced(self._picks[name, episode], _PICKS_DRAWN)
            yield Timeline(name, episode, self._tasks[name, episode], length, picks, stretches)


def thumbnails_in(page: Path) -> Iterator[Thumbnails]:
    """Those of a finished report. A set keeps its pictures nowhere else."""
    figure = r"<div>(<img .*?)</div>\s*<figcaption>([^<]*)<br><small>episode (\d+), step (\d+)"
    for images, task, episode, step in re.findall(figure, page.read_text("utf-8")):
        encoded = re.findall(r"base64,([\w+/=]+)", images)
        yield html.unescape(task), int(episode), int(step), encoded


def _spread(dataset: str, signal: str, dimension: ColumnCoverage) -> Spread:
    low, high = np.quantile(dimension.whole, [0.005, 0.995]).tolist()
    span = (low, high) if high - low > 1e-9 else (low - 1, high + 1)

    def shares(values: Array) -> list[float]:
        counts, _ = np.histogram(np.clip(values, *span), _BINS, span)
        return [count / len(values) for count in counts.tolist()]

    drawn = shares(dimension.whole), shares(dimension.sampled)
    return Spread(dataset, signal, dimension.name, *span, *drawn, dimension.coverage)
