"""An episode, its signals, and the index that lists a dataset's episodes."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from calib.contracts.conventions import Convention
from calib.files.arrays import Array

Signal = Literal["state", "action"]


@dataclass(frozen=True, slots=True)
class Episode:
    task: str
    """The episode's first instruction, or an empty text if it has none."""
    length: int
    origin: str
    """The episode's file and its name in that file, for messages."""
    address: tuple[int | str, ...] = ()
    """Whatever the reader needs to find the episode again."""
    checksum: str = ""
    """A hash of the episode's content, if the reader computed one while indexing."""
    idle: tuple[int, ...] = ()
    """Stored steps that are left out."""

    @property
    def steps(self) -> Sequence[int]:
        """The stored steps in use."""
        every = range(self.length)
        return sorted(set(every) - set(self.idle)) if self.idle else every


def first_instruction(tasks: Iterable[str]) -> str:
    return next((text for text in tasks if text.strip()), "")


@dataclass
class Index:
    """What a reader finds by going through a dataset once."""

    episodes: list[Episode] = field(default_factory=list)
    cameras: list[str] = field(default_factory=list)
    convention: str | None = None
    fps: float | None = None
    missing: list[str] = field(default_factory=list)
    """What the metadata lists and this copy lacks."""
    damaged: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """The choices that the reader made in reading the data, for the log."""
    fingerprint: str = ""
    warnings: list[str] = field(default_factory=list)
    """Contradictions between the files, and data in them that is not read."""


@dataclass(frozen=True)
class Signals:
    """An episode's low-dimensional data, a row per step. What was not recorded is None."""

    step: Array
    """The stored index of each row."""
    task: Sequence[str]
    state: Array | None = None
    action: Array | None = None
    time: Array | None = None
    """The time of each step, in seconds."""
    pose: Array | None = None
    """[steps, arms, 6 or 7]: position, then rotation as the dataset's convention says."""
    gripper: Array | None = None
    """[steps, arms]: 1 is open, 0 is closed."""
    gripper_travel: Array | None = None
    """[steps, arms]: how far the gripper has closed, if that is recorded too. 0 is open."""
    fingers: Array | None = None
    """[steps, arms, 2]: finger joint positions."""
    joint_velocities: Array | None = None

    def row(self, step: int) -> int:
        """The row that holds a stored step."""
        return int(np.searchsorted(self.step, step))

    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def copy(self) -> "Signals":
        arrays = {name: value.copy() for name, value in self.arrays().items()}
        return Signals(task=list(self.task), **arrays)

    def select(self, rows: Sequence[int]) -> "Signals":
        arrays = {name: value[list(rows)] for name, value in self.arrays().items()}
        return Signals(task=[self.task[row] for row in rows], **arrays)

    def interpreted(self, convention: Convention) -> "Signals":
        """A copy with the pose and gripper that the convention finds in the state and action."""
        pose, gripper, where = self.pose, self.gripper, convention.gripper
        fitting = {
            name: values
            for name, values, width in (
                ("state", self.state, convention.state_width),
                ("action", self.action, convention.action_width),
            )
            if values is not None and values.shape[1] == width
        }
        if pose is None and convention.rotation and "state" in fitting:
            pose = fitting["state"][:, None, : 7 if convention.rotation == "quaternion" else 6]
        if gripper is None and where and where.signal in fitting:
            recorded = fitting[where.signal][:, list(where.columns)]
            gripper = np.clip((recorded - where.closed) / (where.open - where.closed), 0, 1)
        return replace(self, pose=pose, gripper=gripper)
