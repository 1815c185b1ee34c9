"""How far predicted actions lie from recorded ones, and whether a baseline's lie closer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median

import numpy as np

from calib.base.errors import shortlist
from calib.evaluate.statistics import Interval, Verdict, judge, median_interval
from calib.files.arrays import Array

_LARGE_SHARE = 0.25
"""A difference of this share is too large to pass, however few episodes show it."""
_NEGLIGIBLE = 1e-5
"""An error or an action below this is nothing in any robot's units."""


@dataclass(frozen=True)
class PredictedActions:
    """Predictions beside the recorded actions. Each array has an entry for each action."""

    predicted: Array
    recorded: Array
    task: Array
    episode: Array
    frame: Array
    names: Sequence[str]
    grippers: Sequence[int]

    @cached_property
    def errors(self) -> Array:
        errors: Array = np.abs(self.predicted.astype(np.float64) - self.recorded)
        return errors

    @property
    def motion(self) -> list[int]:
        return [column for column in range(len(self.names)) if column not in self.grippers]


@dataclass(frozen=True)
class ActionErrors:
    """Mean absolute errors, in the policy's units."""

    success_rate: None
    episodes: int
    frames: int
    action_error: float
    """The mean over all dimensions but the grippers."""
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
class Deviation(ActionErrors):
    dimensions: list[Dimension]
    tasks: dict[str, ActionErrors]


def measure_deviation(actions: PredictedActions) -> Deviation:
    whole = _error(actions, np.ones(len(actions.task), bool))
    spreads = np.abs(actions.recorded - np.median(actions.recorded, axis=0)).mean(axis=0)
    dimensions = [
        Dimension(name, column in actions.grippers, whole.by_dimension[column], float(spread))
        for column, (name, spread) in enumerate(zip(actions.names, spreads, strict=True))
    ]
    tasks = {task: _error(actions, actions.task == task) for task in sorted(set(actions.task))}
    return Deviation(**vars(whole), dimensions=dimensions, tasks=tasks)


def _error(actions: PredictedActions, rows: Array) -> ActionErrors:
    errors = actions.errors[rows].mean(axis=0)
    return ActionErrors(
        success_rate=None,
        episodes=len(set(actions.episode[rows])),
        frames=len(set(actions.frame[rows])),
        action_error=float(errors[actions.motion].mean()),
        gripper_error=float(errors[list(actions.grippers)].mean()) if actions.grippers else None,
        by_dimension=errors.tolist(),
    )


@dataclass(frozen=True)
class DeviationChange:
    verdict: Verdict
    summary: str
    difference: float
    """The median over episodes of the change in `action_error`, as a share of the baseline's."""
    interval: Interval | None
    margin: float
    lost: int
    """The number of episodes with a greater `action_error` than the baseline's."""
    gained: int
    relative_action_error: float
    """The L2 distance between the two policies' actions, as a share of the baseline's."""
    causes: list[str]
    """The dimensions and tasks that the verdict rests on, if any stand out."""


@dataclass(frozen=True)
class _Component:
    """One dimension of the actions, or one task."""

    name: str
    change: float
    """The change in its mean error, as a share of the baseline's."""
    distance: float
    """The `relative_action_error` of this component alone."""
    is_worse: bool
    is_in_doubt: bool


def compare_deviation(
    policy: PredictedActions, baseline: PredictedActions, margin: float
) -> DeviationChange:
    """Frames of one episode are alike, so only episodes count as evidence. A mean can hide one
    broken dimension or task, so each of those is judged as well as the motion."""
    ours, theirs = (
        _by_episode(side.episode, side.errors[:, side.motion].mean(axis=1))
        for side in (policy, baseline)
    )
    changes = ((ours - theirs) / max(theirs.mean(), _NEGLIGIBLE)).tolist()
    interval = median_interval(changes)
    verdict, opening, causes = _judge(interval, list(_components(policy, baseline, margin)), margin)
    lost, gained = int((ours > theirs).sum()), int((ours < theirs).sum())
    bounds = f" (95%: {interval[0]:+.1%} to {interval[1]:+.1%})" if interval else ""
    distance = _distance(policy.predicted, baseline.predicted)
    summary = (
        f"{opening}. The {'motion ' if policy.grippers else ''}error is greater in {lost} and "
        f"smaller in {gained} of {len(changes)} episodes, a median change of "
        f"{median(changes):+.1%}{bounds}. The two policies' actions differ by {distance:.1%}."
    )
    figures = (median(changes), interval, margin, lost, gained, distance)
    return DeviationChange(verdict, summary, *figures, [component.name for component in causes])


def _judge(
    interval: Interval | None, components: list[_Component], margin: float
) -> tuple[Verdict, str, list[_Component]]:
    """The verdict, its words, and the components that decided it."""
    motion = judge(interval and (-interval[1], -interval[0]), margin)
    components = sorted(components, key=lambda component: -component.change)
    further = "Further from the recorded actions than the baseline"
    if worse := [component for component in components if component.is_worse]:
        return "worse", f"{further} in {_with_changes(worse)}", worse
    if motion == "worse":
        return motion, further, []
    doubts = [component for component in components if component.is_in_doubt]
    if motion == "better" and not doubts:
        return motion, "Closer to the recorded actions than the baseline", []
    apart = sorted(
        (p for p in components if p.distance > _LARGE_SHARE),
        key=lambda component: -component.distance,
    )
    if interval and apart:
        listed = shortlist(
            (f"{component.name} (by {component.distance:.0%})" for component in apart), 3
        )
        words = f"Acts differently from the baseline in {listed}, so only a trial can tell"
        return "different", words, apart
    if motion == "no_worse" and not doubts:
        return motion, f"No more than {100 * margin:g}% further from the recorded actions", []
    grown = [component for component in doubts if interval or component.change > margin]
    where = f", or to rule out a larger error in {_with_changes(grown)}" if grown else ""
    return "too_few_episodes", f"Too few episodes to tell{where}", grown


def _with_changes(components: list[_Component]) -> str:
    return shortlist((f"{component.name} ({component.change:+.0%})" for component in components), 3)


def _components(
    policy: PredictedActions, baseline: PredictedActions, margin: float
) -> Iterator[_Component]:
    # Dimensions have units of their own, so each counts by the baseline's error in it.
    scales = np.maximum(baseline.errors.mean(axis=0), _NEGLIGIBLE)
    growth = (policy.errors - baseline.errors) / scales

    def component(
        name: str, rows: Array | slice, columns: list[int] | slice, is_task: bool
    ) -> _Component:
        changes = _by_episode(policy.episode[rows], growth[rows, columns].mean(axis=1))
        change, interval = float(changes.mean()), median_interval(changes.tolist())
        low, high = interval or (-np.inf, np.inf)
        # In some datasets each episode has a task of its own, which no number of episodes would
        # clear. So a task is in doubt only if its error has grown, and not if it is unproven.
        allowed = margin if interval else max(margin, _LARGE_SHARE)
        is_in_doubt = change > allowed or (not is_task and high >= margin)
        distance = _distance(policy.predicted[rows, columns], baseline.predicted[rows, columns])
        return _Component(name, change, distance, low > margin, is_in_doubt)

    for column, name in enumerate(policy.names):
        yield component(name, slice(None), [column], is_task=False)
    if len(tasks := sorted(set(policy.task))) > 1:
        for task in tasks:
            yield component(f"the task '{task}'", policy.task == task, slice(None), is_task=True)


def _by_episode(episodes: Array, values: Array) -> Array:
    _, groups = np.unique(episodes, return_inverse=True)
    return np.bincount(groups, values) / np.bincount(groups)


def _distance(ours: Array, theirs: Array) -> float:
    size = max(float(np.linalg.norm(theirs)), _NEGLIGIBLE * theirs.size**0.5)
    return float(np.linalg.norm(ours - theirs)) / size


def dimension_names(recorded: Sequence[str], width: int) -> list[str]:
    """The dataset's names, unless the policy's actions have another width than the dataset's."""
    return list(recorded) if len(recorded) == width else [f"action {n}" for n in range(width)]


def gripper_columns(names: Sequence[str], known: Sequence[int] = ()) -> list[int]:
    """Those that a convention makes `known`, or else those whose names say so."""
    return sorted(known) or [n for n, name in enumerate(names) if "gripper" in name.lower()]
