"""The report that a set keeps as `<name>_report.html`."""

import html
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from calib.base.spacing import evenly_spaced
from calib.contracts.dataset import Dataset
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.report.advice import SHARE_OF_CHANCE, coverage_by_chance
from calib.report.report import Drawing, Gallery, Note, Picture, Report, Table, Tile, Verdict, bars
from calib.sets.coverage import EPISODES_COMPARED, ColumnCoverage, Survey
from calib.sets.frames import count_tasks, pick_of
from calib.sets.metadata import Origin, Provenance

Thumbnails = tuple[str, int, int, list[str]]
"""A sample's task, episode and step, and base64 JPEGs of what the model saw."""
SAMPLES_PICTURED = 12
_PICKS_DRAWN = 300
_EPISODES_DRAWN = 24
_DIMENSIONS_DRAWN = 16
_BINS = 24
_TASKS_LISTED = 40
_LENGTH_GROUPS = 8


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
    """Where the picks fall in one episode."""

    episode: int
    task: str
    length: int
    picks: Sequence[Pick]
    closed: list[tuple[int, int]]
    """The stretches of steps in which a gripper is closed."""


def set_report(
    name: str,
    origin: Origin,
    frames: pa.Table,
    tokens: Mapping[str, int],
    thumbnails: Sequence[Thumbnails],
    datasets: Sequence[Dataset] = (),
    surveys: Sequence[Survey] = (),
) -> Report:
    """`tokens` counts the set's tokens of each kind. A merged set has no `datasets` to survey."""
    provenance, episodes = origin.provenance, defaultdict(list)
    for row in frames.to_pylist():
        if row["episode"] is not None:  # The original script records no picks.
            episodes[row["dataset"], row["episode"]].append(row)
    report = Report(name, f"{origin.model} on {origin.dataset}", warnings=provenance.warnings)
    report.verdicts = advice_of(provenance)
    if not (provenance.warnings or provenance.advice):
        all_clear = "No warnings. No episode was left out, and no camera is constant."
        report.verdicts.append(Verdict(all_clear, is_good=True))
    all_episodes = sum(dataset.total_episodes for dataset in provenance.datasets)
    report.tiles += [Tile(str(len(frames)), "frames")]
    report.tiles += [Tile(f"{len(episodes)} of {all_episodes}", "episodes")]
    columns = (frames[key].to_pylist() for key in ("dataset", "task", "episode"))
    tasks = count_tasks(zip(*columns, strict=True))
    _add_coverage(report, provenance, frames, sum(bool(task) for _, task, _, _ in tasks))
    report.logged["thumbnails"] = gallery = Gallery([Picture(*seen) for seen in thumbnails])
    report.add("What the model saw", gallery if thumbnails else None)
    _add_tasks(report, tasks, len(provenance.datasets) > 1)
    _add_sequences(report, frames, tokens, origin.hidden_dim)
    _add_spreads(report, surveys)
    _add_timelines(report, provenance, episodes, datasets)
    report.add("Provenance", Drawing("provenance.html", {"provenance": provenance}))
    return report


def advice_of(provenance: Provenance) -> list[Verdict]:
    return [Verdict("Advice", False, provenance.advice)] if provenance.advice else []


def _add_coverage(report: Report, provenance: Provenance, frames: pa.Table, tasks: int) -> None:
    if (coverage := provenance.coverage) is None:
        report.tiles.append(Tile(str(tasks), "tasks"))
        return
    report.tiles.append(Tile(f"{coverage.tasks} of {coverage.possible_tasks}", "tasks"))
    by_chance = coverage_by_chance(frames["dataset"].to_pylist())
    shares = {"states": coverage.state, "actions": coverage.action}
    tiles = [
        Tile(f"{share:.0%}", f"of {signal} covered", f"random frames: {by_chance:.0%}")
        for signal, share in shares.items()
        if share is not None
    ]
    report.tiles += tiles
    note = Note(
        "Coverage grows with the number of frames. As many frames drawn at random would cover "
        f"about {by_chance:.0%}, and a set that reaches under {SHARE_OF_CHANCE:.0%} of that is "
        "poorly spread."
    )
    report.add("", note if tiles else None)


def _add_tasks(report: Report, tasks: Sequence[tuple[Any, ...]], is_mixture: bool) -> None:
    listed = sorted(tasks, key=lambda task: -task[-1])[:_TASKS_LISTED]
    rows = [
        [(task or "(no instruction)") + (f" ({dataset})" if is_mixture else ""), *counts]
        for dataset, task, *counts in listed
    ]
    table = Table(["task", "episodes", "frames"], rows, bars(task[-1] for task in listed))
    more = len(tasks) - len(listed)
    note = Note(f"The frames table lists {more} more tasks.") if more else None
    report.add("Frames per task", table, note, half=True)


def _add_sequences(
    report: Report, frames: pa.Table, tokens: Mapping[str, int], width: int | None
) -> None:
    means = {kind: tokens[kind] / len(frames) for kind in sorted(tokens)}
    report.logged["composition"] = Table(["segment", "rows"], list(means.items()))
    counts = Counter(filter(None, frames["seq_len"].to_pylist()))
    if not (lengths := sorted(counts)):
        return
    report.tiles.append(Tile(_span(lengths), f"tokens of width {width}"))
    size = math.ceil(len(lengths) / _LENGTH_GROUPS)
    groups = [lengths[start : start + size] for start in range(0, len(lengths), size)]
    by_length = {f"{_span(group)} tokens": sum(counts[n] for n in group) for group in groups}
    by_kind = [[kind, f"{mean:.1f} tokens"] for kind, mean in means.items()]
    report.add(
        "What a sequence is made of",
        Table(None, by_kind, bars(means.values(), sum(means.values()))),
        Table(["length", "frames"], list(by_length.items()), bars(by_length.values(), len(frames))),
        half=True,
    )


def _span(lengths: Sequence[int]) -> str:
    return f"{lengths[0]} to {lengths[-1]}" if len(lengths) > 1 else str(lengths[0])


def _add_spreads(report: Report, surveys: Sequence[Survey]) -> None:
    legend: Note | None = Note(
        f"The grey bars count every step of up to {EPISODES_COMPARED} episodes that the sampler "
        "could take, and the blue bars count the set's frames. A step is covered if a frame has a "
        "value close to its own. The overlap says how alike the two shapes are, and is not judged. "
        "The last line gives the ends of the axis, in the dataset's units."
    )
    columns = ["dataset", "dimension", "low", "high", "overlap", "coverage"]
    for signal in ("action", "state"):
        spreads = [
            _spread(survey.name, signal, dimension)
            for survey in surveys
            for dimension in survey.dimensions.get(signal, [])[:_DIMENSIONS_DRAWN]
        ]
        report.logged[f"{signal}s"] = Table(columns, list(map(attrgetter(*columns), spreads)))
        if spreads:
            drawing = Drawing("spreads.html", {"spreads": spreads, "is_mixture": len(surveys) > 1})
            report.add(f"Sampled {signal}s against the whole dataset's", legend, drawing)
            legend = None


def _add_timelines(
    report: Report,
    provenance: Provenance,
    episodes: Mapping[tuple[str, int], Sequence[dict[str, Any]]],
    datasets: Sequence[Dataset],
) -> None:
    """`episodes` holds the rows of the frames table, by dataset and episode."""
    records = {record.name: record for record in provenance.datasets}
    opened, timelines = {dataset.name: dataset for dataset in datasets}, []
    for (name, episode), rows in evenly_spaced(list(episodes.items()), _EPISODES_DRAWN):
        if name in records:
            gripper = opened[name].signals(episode).gripper if name in opened else None
            closed = np.zeros(0) if gripper is None else (gripper < 0.5).any(axis=1)
            edges = np.flatnonzero(np.diff(closed, prepend=0, append=0)).tolist()
            stretches = list(zip(edges[::2], edges[1::2], strict=True))
            length = records[name].episodes[str(episode)].length
            picks = list(map(pick_of, evenly_spaced(rows, _PICKS_DRAWN)))
            timelines.append(Timeline(episode, rows[0]["task"], length, picks, stretches))
    legend = "Each row is an episode from start to end, and each blue mark is one of the samples."
    if any(pick.target_step is not None for line in timelines for pick in line.picks):
        legend += " An amber mark is the keyframe that a sample leads to."
    if any(line.closed for line in timelines):
        legend += " The gripper is closed in the grey stretches."
    if len(timelines) < len(episodes):
        legend += f" {len(timelines)} of {len(episodes)} episodes are shown."
    drawing = Drawing("timelines.html", {"timelines": timelines})
    report.add("Where the frames fall", Note(legend), drawing)


def thumbnails_in(page: Path) -> Iterator[Thumbnails]:
    """The thumbnails in a stored set's page, which is the only place where it keeps them."""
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
