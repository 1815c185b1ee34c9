"""Each convention's actions in Open-X form: six motions, then a gripper for which 1 is open."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from calib.contracts.conventions import Convention
from calib.files.arrays import Array


def _unchanged(action: Array, state: Array | None) -> Array:
    return action


def _with_gripper(motion: Array, gripper: Array) -> Array:
    return np.column_stack([motion[:, :6], gripper]).astype(np.float32)


def _libero(action: Array, state: Array | None) -> Array:
    return _with_gripper(action, 1 - action[:, 6].clip(0, 1))


def _droid(action: Array, state: Array | None) -> Array:
    return _with_gripper(action, 1 - action[:, 6])


def _bridge(action: Array, state: Array | None) -> Array:
    """The action is the motion that was reached. A half-open gripper takes its next value."""
    assert state is not None
    gripper = action[:, 6].copy()
    for row in reversed(range(len(gripper))):
        following = gripper[min(row + 1, len(gripper) - 1)]
        gripper[row] = 1 if gripper[row] > 0.95 else 0 if gripper[row] < 0.05 else following
    return _with_gripper(np.diff(state, axis=0, append=state[-1:]), gripper)


def _irasim(action: Array, state: Array | None) -> Array:
    """Its stored motion is in the gripper's frame, and Open-X's is in the robot's."""
    assert state is not None
    motion = np.diff(state, axis=0, append=state[-1:])
    motion[:, 3:6] = (motion[:, 3:6] + np.pi) % (2 * np.pi) - np.pi
    return _with_gripper(motion, action[:, 6])


def _fractal(action: Array, state: Array | None) -> Array:
    """Commands to open or close become the state that they leave the gripper in."""
    commands = np.flatnonzero(np.abs(action[:, 6]) > 0.1)
    opens = action[commands, 6] < 0
    states = np.array([not opens[0] if len(opens) else True, *opens])
    return _with_gripper(action, states[np.searchsorted(commands, np.arange(len(action)), "right")])


@dataclass(frozen=True)
class Conversion:
    convert: Callable[[Array, Array | None], Array]
    """Converts an episode's float32 actions, given its states. The number of steps stays."""
    dropped_first: int = 0
    dropped_last: int = 0
    needs_state: bool = False
    has_joint_actions: bool = False
    """Joint actions are all scaled, by their extremes. Others go by quantiles, but for the
    gripper."""

    def kept(self, length: int) -> slice:
        return slice(self.dropped_first, max(0, length - self.dropped_last))


CONVERSIONS = {
    "libero": Conversion(_libero),
    "libero_raw": Conversion(_libero),
    "robomimic": Conversion(_libero),
    "bridge": Conversion(_bridge, dropped_first=1, dropped_last=1, needs_state=True),
    "irasim": Conversion(_irasim, dropped_last=1, needs_state=True),
    "fractal": Conversion(_fractal),
    "droid": Conversion(_droid),
    "aloha": Conversion(_unchanged, has_joint_actions=True),
    "openx": Conversion(_unchanged),
}


def gripper_command(openness: Array, convention: Convention) -> Array:
    """Turn an openness back into a robot's command. DROID takes a position, and other robots are
    told to open or close in full."""
    gripper = convention.gripper
    if gripper is None:
        return openness
    if convention.name == "droid":
        return np.asarray(1 - openness.clip(0, 1))
    opened, closed = (-1, 1) if convention.name == "fractal" else (gripper.open, gripper.closed)
    return np.asarray(closed + (np.sign(2 * openness - 1) + 1) / 2 * (opened - closed))
