"""How far predicted actions lie from recorded ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from calib.files.arrays import Array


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
