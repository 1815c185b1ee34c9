"""Whether a policy lies further from the recorded actions than a baseline does.

A mean can hide one broken dimension or task, so each of those is judged as well as the motion.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import numpy as np

from calib.base.errors import shortlist
from calib.evaluate.deviation import Chunks
from calib.evaluate.statistics import Interval, Verdict, judge, median_interval
from calib.files.arrays import Array

_PLAINLY = 0.25
"""A difference of this share is too large to pass, however few episodes show it."""
_NEGLIGIBLE = 1e-5
"""An error or an action below this is nothing in any robot's units."""


@dataclass(frozen=True)
class DeviationChange:
    verdict: Verdict
    summary: str
    difference: float
    """The median over episodes of the change in `action_error`, as a share of the baseline's."""
    interval: Interval | None
    margin: float
    lost: int
    """Episodes with a greater `action_error` than the baseline's."""
    gained: int
    relative_action_error: float
    """The L2 distance between the two policies' actions, as a share of the baseline's."""
    causes: list[str]
    """The dimensions and tasks that the verdict rests on, if any stand out."""


@dataclass(frozen=True)
class _Part:
    """One dimension of the actions, or one task."""

    name: str
    change: float
    """In its mean error, as a share of the baseline's."""
    distance: float
    """Its own `relative_action_error`."""
    is_worse: bool
    is_in_doubt: bool


def compare_deviation(policy: Chunks, baseline: Chunks, margin: float) -> DeviationChange:
    """Frames of one episode are alike, so only episodes count as evidence."""
    ours, theirs = (
        _by_episode(side.episode, side.errors[:, side.motion].mean(axis=1))
        for side in (policy, baseline)
    )
    changes = ((ours - theirs) / max(theirs.mean(), _NEGLIGIBLE)).tolist()
    interval = median_interval(changes)
    verdict, opening, causes = _judge(interval, list(_parts(policy, baseline, margin)), margin)
    lost, gained = int((ours > theirs).sum()), int((ours < theirs).sum())
    bounds = f" (95%: {interval[0]:+.1%} to {interval[1]:+.1%})" if interval else ""
    distance = _distance(policy.predicted, baseline.predicted)
    summary = (
        f"{opening}. The {'motion ' if policy.grippers else ''}error is greater in {lost} and "
        f"smaller in {gained} of {len(changes)} episodes, a median change of "
        f"{median(changes):+.1%}{bounds}. The two policies' actions differ by {distance:.1%}."
    )
    figures = (median(changes), interval, margin, lost, gained, distance)
    return DeviationChange(verdict, summary, *figures, [part.name for part in causes])


def _judge(
    interval: Interval | None, parts: list[_Part], margin: float
) -> tuple[Verdict, str, list[_Part]]:
    """The verdict, its words, and the parts that decided it."""
    motion = judge(interval and (-interval[1], -interval[0]), margin)
    parts = sorted(parts, key=lambda part: -part.change)
    further = "Further from the recorded actions than the baseline"
    if worse := [part for part in parts if part.is_worse]:
        return "worse", f"{further} in {_with_changes(worse)}", worse
    if motion == "worse":
        return motion, further, []
    doubts = [part for part in parts if part.is_in_doubt]
    if motion == "better" and not doubts:
        return motion, "Closer to the recorded actions than the baseline", []
    apart = sorted((p for p in parts if p.distance > _PLAINLY), key=lambda part: -part.distance)
    if interval and apart:
        listed = shortlist((f"{part.name} (by {part.distance:.0%})" for part in apart), 3)
        words = f"Acts differently from the baseline in {listed}, so only a trial can tell"
        return "different", words, apart
    if motion == "no_worse" and not doubts:
        return motion, f"No more than {100 * margin:g}% further from the recorded actions", []
    grown = [part for part in doubts if interval or part.change > margin]
    where = f", and the error may have grown in {_with_changes(grown)}" if grown else ""
    return "too_few_episodes", f"Too few episodes to tell{where}", grown


def _with_changes(parts: list[_Part]) -> str:
    return shortlist((f"{part.name} ({part.change:+.0%})" for part in parts), 3)


def _parts(policy: Chunks, baseline: Chunks, margin: float) -> Iterator[_Part]:
    # Dimensions have units of their own, so each counts by the baseline's error in it.
    scales = np.maximum(baseline.errors.mean(axis=0), _NEGLIGIBLE)
    growth = (policy.errors - baseline.errors) / scales

    def part(name: str, rows: Array | slice, columns: list[int] | slice, is_task: bool) -> _Part:
        changes = _by_episode(policy.episode[rows], growth[rows, columns].mean(axis=1))
        change, interval = float(changes.mean()), median_interval(changes.tolist())
        low, high = interval or (-np.inf, np.inf)
        # In some datasets each episode has a task of its own, which no number of episodes would
        # clear. So a task is in doubt only if its error has grown, and not if it is unproven.
        allowed = margin if interval else max(margin, _PLAINLY)
        is_in_doubt = change > allowed or (not is_task and high >= margin)
        distance = _distance(policy.predicted[rows, columns], baseline.predicted[rows, columns])
        return _Part(name, change, distance, low > margin, is_in_doubt)

    for column, name in enumerate(policy.names):
        yield part(name, slice(None), [column], is_task=False)
    if len(tasks := sorted(set(policy.task))) > 1:
        for task in tasks:
            yield part(f"the task '{task}'", policy.task == task, slice(None), is_task=True)


def _by_episode(episodes: Array, values: Array) -> Array:
    _, groups = np.unique(episodes, return_inverse=True)
    return np.bincount(groups, values) / np.bincount(groups)


def _distance(ours: Array, theirs: Array) -> float:
    size = max(float(np.linalg.norm(theirs)), _NEGLIGIBLE * theirs.size**0.5)
    return float(np.linalg.norm(ours - theirs)) / size
