"""How far predicted actions lie from recorded ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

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

    @cached_property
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
