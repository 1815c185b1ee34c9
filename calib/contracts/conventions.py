"""What a dataset's numbers mean: its rotations, its gripper values, and which way is up."""

from dataclasses import dataclass, replace
from typing import Literal

from calib.files.arrays import Array

Rotation = Literal["euler", "axis_angle", "quaternion"]


@dataclass(frozen=True)
class Gripper:
    """Where the grippers are recorded, and the values for fully open and fully closed."""

    signal: Literal["state", "action"]
    columns: tuple[int, ...]
    open: float
    closed: float


@dataclass(frozen=True)
class Convention:
    name: str
    state_width: int | None
    action_width: int | None
    rotation: Rotation | None
    """If set, the state starts with x, y, z and the rotation; quaternions are x, y, z, w."""
    gripper: Gripper | None
    upside_down: bool = False

    def names(self, signal: str, width: int) -> dict[int, str]:
        """Names for the columns of a signal that are known to be grippers."""
        gripper, usual = self.gripper, self.state_width if signal == "state" else self.action_width
        if gripper is None or (gripper.signal, usual) != (signal, width):
            return {}
        is_alone = len(gripper.columns) == 1
        return {c: "gripper" if is_alone else f"gripper {n}" for n, c in enumerate(gripper.columns)}

    def doubt(self, action: Array | None) -> str | None:
        """The end of a message, if the actions' gripper range is not this convention's.

        Grippers that run from -1 to 1 and those that run from 0 to 1 are easily confused.
        """
        gripper = self.gripper
        if action is None or gripper is None or (gripper.signal, action.shape[1]) != ("action", 7):
            return None
        lowest, expected = float(action[:, 6].min(initial=1)), min(gripper.open, gripper.closed)
        if (lowest < -0.5) == (expected < 0):
            return None
        return (
            f"has gripper values from {lowest:.2g}, and those of {self.name} start at {expected}."
        )


_LIBERO = Convention("libero", 8, 7, "axis_angle", Gripper("action", (6,), open=-1, closed=1))

CONVENTIONS = {
    convention.name: convention
    for convention in (
        _LIBERO,
        replace(_LIBERO, name="libero_raw", upside_down=True),
        replace(_LIBERO, name="robomimic", state_width=9, rotation="quaternion"),
        Convention("bridge", 7, 7, "euler", Gripper("action", (6,), open=1, closed=0)),
        Convention("irasim", 7, 7, "euler", Gripper("state", (6,), open=1, closed=0)),
        Convention("fractal", 8, 7, "quaternion", Gripper("state", (7,), open=0, closed=1)),
        Convention("droid", 7, 7, "euler", Gripper("state", (6,), open=0, closed=1)),
        Convention("aloha", 14, 14, None, Gripper("action", (6, 13), open=1, closed=0)),
        Convention("rlbench", None, None, "quaternion", None),
        Convention("openx", None, 7, None, Gripper("action", (6,), open=1, closed=0)),
    )
}
