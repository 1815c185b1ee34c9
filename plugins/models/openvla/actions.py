"""OpenVLA's actions: from each robot's form to Open-X's, then to [-1, 1], and then to tokens.

Open-X's form is six motions, and then a gripper for which 1 is open.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.conventions import Convention
from calib.files.arrays import Array
from calib.processing.normalization import Normalizer, Scaler, sound_statistics

VOCABULARY = 32000
_EDGES = np.linspace(-1, 1, 256)
BIN_CENTRES = (_EDGES[:-1] + _EDGES[1:]) / 2
_MOTIONS = 6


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


@dataclass(frozen=True, kw_only=True)
class OpenVLANormalizer(Normalizer):
    mask: list[bool]
    """Which columns are scaled."""

    @classmethod
    def read(cls, stated: Mapping[str, Any], signal: str, of_joints: bool) -> Self:
        """Joints are scaled by their extremes. Other actions are scaled by their quantiles, and
        their gripper stays as it is."""
        extremes = ("min", "max") if stated.keys() & {"min", "max"} else ()
        mode = "MIN_MAX" if of_joints and extremes else "QUANTILES"
        names = (*extremes, *Normalizer(mode, stated).needs)
        width = len(sound_statistics(stated, names, signal)[0])
        usual = [of_joints or signal != "action" or column < _MOTIONS for column in range(width)]
        mask = stated.get("mask", usual)
        if not isinstance(mask, list) or len(mask) != width or any(m not in (0, 1) for m in mask):
            raise CalibError(
                f"The checkpoint's {signal} mask is not {width} values of true or false. "
                "Mend it, or use the dataset's statistics with model.statistics=dataset."
            )
        return cls(mode, stated, signal=signal, mask=list(map(bool, mask)))

    @cached_property
    def scaler(self) -> Scaler:
        """As in training, which clips, and zeroes the columns that never change."""
        low, high = self.pair
        scaler = Scaler.over(low, high - low + self.eps, np.float32)
        least, most = (np.array(self.statistics.get(end, np.nan), float) for end in ("min", "max"))
        mask, is_constant = np.array(self.mask), np.ravel(least) == np.ravel(most)
        units = np.where(mask, scaler.units, [[1], [0]])
        return replace(scaler, units=units, clips=True, is_scaled=mask, is_constant=is_constant)

    def as_deployed(self, values: Array) -> Array:
        """Upstream's deployment does not zero the constant columns."""
        return replace(self.scaler, is_constant=False)(values)

    def recorded(self) -> dict[str, Any]:
        return {"low": self.pair[0].tolist(), "high": self.pair[1].tolist(), "mask": self.mask}


def encode(actions: Array) -> Array:
    return np.asarray(VOCABULARY - _EDGES.searchsorted(actions.clip(-1, 1), "right"), np.int64)
