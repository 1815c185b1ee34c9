"""How far predicted actions lie from recorded ones, and whether further than a baseline's."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median

import numpy as np

from calib.evaluate.statistics import Interval, Verdict, judge, median_interval
from calib.files.arrays import Array


@dataclass(frozen=True)
class Chunks:
    """A row for each recorded action that some frame's chunk covers."""

    predicted: Array
    recorded: Array
    task: Array
    episode: Array
    frame: Array
    names: Sequence[str]
    grippers: Sequence[int]

    @property
    def errors(self) -> Array:
        errors: Array = np.abs(self.predicted.astype(np.float64) - self.recorded)
        return errors

    @property
    def motion(self) -> list[int]:
        return [column for column in range(len(self.names)) if column not in self.grippers]


@dataclass(frozen=True)
class Distance:
    """Mean absolute errors, in the policy's units."""

    success_rate: None
    episodes: int
    frames: int
    action_error: float
    """Over all dimensions but the grippers."""
    gripper_error: float | None
    by_dimension: list[float]


@dataclass(frozen=True)
class Dimension:
    name: str
    gripper: bool
    error: float
    spread: float
    """The error of the best constant answer, which a policy should beat."""


@dataclass(frozen=True)
class Deviation(Distance):
    dimensions: list[Dimension]
    tasks: dict[str, Distance]


@dataclass(frozen=True)
class DeviationChange:
    verdict: Verdict
    summary: str
    difference: float
    """The median over episodes of the change in `action_error`, as a share of the baseline's."""
    interval: Interval | None
    margin: float
    lost: int
    """Episodes with a greater error than the baseline's."""
    gained: int
    relative_action_error: float
    """The L2 distance between the two policies' actions, as a share of the baseline's."""


def measure_deviation(chunks: Chunks) -> Deviation:
    whole = _error(chunks, np.ones(len(chunks.task), bool))
    spreads = np.abs(chunks.recorded - np.median(chunks.recorded, axis=0)).mean(axis=0)
    dimensions = [
        Dimension(name, column in chunks.grippers, whole.by_dimension[column], float(spread))
        for column, (name, spread) in enumerate(zip(chunks.names, spreads, strict=True))
    ]
    tasks = {task: _error(chunks, chunks.task == task) for task in sorted(set(chunks.task))}
    return Deviation(**vars(whole), dimensions=dimensions, tasks=tasks)


def _error(chunks: Chunks, rows: Array) -> Distance:
    errors = chunks.errors[rows].mean(axis=0)
    return Distance(
        success_rate=None,
        episodes=len(set(chunks.episode[rows])),
        frames=len(set(chunks.frame[rows])),
        action_error=float(errors[chunks.motion].mean()),
        gripper_error=float(errors[list(chunks.grippers)].mean()) if chunks.grippers else None,
        by_dimension=errors.tolist(),
    )


def compare_deviation(policy: Chunks, baseline: Chunks, margin: float) -> DeviationChange:
    """Frames of one episode are alike, so only episodes count as evidence."""
    ours, theirs = _by_episode(policy), _by_episode(baseline)
    changes = ((ours - theirs) / _nonzero(theirs.mean())).tolist()
    interval = median_interval(changes)
    verdict = judge(interval and (-interval[1], -interval[0]), margin)
    lost, gained = int((ours > theirs).sum()), int((ours < theirs).sum())
    opening = {
        "worse": "Further from the recorded actions than the baseline",
        "better": "Closer to the recorded actions than the baseline",
        "no_worse": f"No more than {100 * margin:g}% further from the recorded actions",
        "too_few_episodes": "Too few episodes to tell",
    }[verdict]
    bounds = f" (95%: {interval[0]:+.1%} to {interval[1]:+.1%})" if interval else ""
    apart = np.linalg.norm(policy.predicted - baseline.predicted)
    relative = float(apart / _nonzero(np.linalg.norm(baseline.predicted)))
    summary = (
        f"{opening}: the error is greater in {lost} and smaller in {gained} of {len(changes)} "
        f"episodes, a median change of {median(changes):+.1%}{bounds}. "
        f"The two policies' actions differ by {relative:.1%}."
    )
    figures = (median(changes), interval, margin, lost, gained, relative)
    return DeviationChange(verdict, summary, *figures)


def _by_episode(chunks: Chunks) -> Array:
    _, episodes = np.unique(chunks.episode, return_inverse=True)
    errors = chunks.errors[:, chunks.motion].mean(axis=1)
    return np.bincount(episodes, errors) / np.bincount(episodes)


def _nonzero(scale: float | np.floating) -> float:
    return max(float(scale), 1e-12)
