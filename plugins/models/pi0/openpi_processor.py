"""openpi's own way from an observation to pi0's or pi0.5's inputs, and back to actions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calib.contracts.episodes import Signal
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.plugins.models.pi0.processor import Pi0Processor, cleaned, prompt_with_state
from calib.processing.robot import Robot

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0

# One arm of an ALOHA is six joints and a gripper. A command is the policy's value times the scale,
# plus the offset: two joints turn the other way, and the gripper's angle is rescaled to 0 to 1.
_GRIPPER_ZERO, _GRIPPER_RANGE, _CLOSED, _OPEN = 0.5476, 1.082, -0.6213, 1.4910
_SIGNS = np.tile([1, -1, -1, 1, 1, 1, 1], 2)
_IS_GRIPPER = np.arange(14) % 7 == 6
_SCALES = np.where(_IS_GRIPPER, 1 / (_OPEN - _CLOSED), _SIGNS)
_OFFSETS = np.where(_IS_GRIPPER, (_GRIPPER_ZERO - _CLOSED) / (_OPEN - _CLOSED), 0)
_FINGERS_CLOSED, _FINGERS_OPEN, _LINK, _HORN = 0.01844, 0.058, 0.036, 0.022  # metres


class OpenpiProcessor(Pi0Processor):
    def __init__(self, robot: Robot, model: "Pi0", spells_state: bool) -> None:
        super().__init__(robot, model)
        self._spells_state = spells_state

    def text_ids(self, task: str, state: Array) -> Array:
        encode = self.model.vocabulary.encode
        if self._spells_state:
            return encode(prompt_with_state(task, self.normalized_state(state)))
        return np.append(encode(cleaned(task)), encode("\n"))

    def truncated(self, ids: Array, most: int, settings: Mapping[str, Any]) -> Array:
        """openpi always cuts the end, whatever the tokenizer's own settings are."""
        return super().truncated(ids, most, {})

    def picture(self, frame: Array) -> Array:
        """Pillow's filter smooths as it shrinks and rounds to bytes, and LeRobot's does neither."""
        height, width = self.image_size
        ratio = max(frame.shape[1] / width, frame.shape[0] / height)
        rows, columns = (max(1, int(side / ratio)) for side in frame.shape[:2])
        resized = Image.fromarray(frame).resize((columns, rows), Image.Resampling.BILINEAR)
        canvas = Image.new("RGB", (width, height))
        canvas.paste(resized, ((width - columns) // 2, (height - rows) // 2))
        return np.array(canvas)


class AlohaProcessor(OpenpiProcessor):
    """With `adapt_to_pi`, the policy learnt the joints and grippers in other units than ALOHA's."""

    def misfit(self, signal: Signal, values: Array) -> str | None:
        return super().misfit(signal, _as_learnt_state(values) if signal == "state" else values)

    def scaled(self, state: Array | None) -> Sample:
        sample = super().scaled(state)
        scale, offset = sample["action_units"]
        return sample | {"action_units": np.array([scale * _SCALES, offset * _SCALES + _OFFSETS])}

    def as_learnt(self, actions: Array, state: Array) -> Array:
        return super().as_learnt((actions - _OFFSETS) / _SCALES, state)

    def origin(self, state: Array) -> Array:
        return super().origin(_as_learnt_state(state))

    def normalized_state(self, state: Array) -> Array:
        return super().normalized_state(_as_learnt_state(state))


def _as_learnt_state(state: Array) -> Array:
    """ALOHA reports how far its fingers are open, and the policy learnt the servo's angle."""
    learnt = state.astype(np.float64) * _SIGNS
    opening = _FINGERS_CLOSED + learnt[..., _IS_GRIPPER] * (_FINGERS_OPEN - _FINGERS_CLOSED)
    sine = (_HORN**2 + opening**2 - _LINK**2) / (2 * _HORN * opening)
    learnt[..., _IS_GRIPPER] = (np.arcsin(sine.clip(-1, 1)) - _GRIPPER_ZERO) / _GRIPPER_RANGE
    return np.asarray(learnt)
