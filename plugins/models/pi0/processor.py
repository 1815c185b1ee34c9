"""pi0's prefix of images and the task, as LeRobot builds it and as openpi does."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calib.contracts.episodes import Signal
from calib.contracts.processor import Size
from calib.contracts.sample import Inputs, Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.processing.resizing import letterbox
from calib.processing.robot import Robot, RobotProcessor

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0

PATCH = 14
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
# One arm of an ALOHA is six joints and a gripper. A command is the policy's value times the scale,
# plus the offset: two joints turn the other way, and the gripper's angle is rescaled to 0 to 1.
_GRIPPER_ZERO, _GRIPPER_RANGE, _CLOSED, _OPEN = 0.5476, 1.082, -0.6213, 1.4910
_SIGNS = np.tile([1, -1, -1, 1, 1, 1, 1], 2)
_IS_GRIPPER = np.arange(14) % 7 == 6
_SCALES = np.where(_IS_GRIPPER, 1 / (_OPEN - _CLOSED), _SIGNS)
_OFFSETS = np.where(_IS_GRIPPER, (_GRIPPER_ZERO - _CLOSED) / (_OPEN - _CLOSED), 0)
_FINGERS_CLOSED, _FINGERS_OPEN, _LINK, _HORN = 0.01844, 0.058, 0.036, 0.022  # metres


class Pi0Processor(RobotProcessor):
    needs_every_camera = needs_sizes = False

    def __init__(self, robot: Robot, model: "Pi0") -> None:
        config = model.config
        widths = config["max_state_dim"], config["max_action_dim"]
        super().__init__(robot, config["chunk_size"], widths)
        self.model, self.centres_frames = model, not model.is_of_lerobot_0_4
        height, width = config["image_resolution"]
        self.image_size: Size = height, width

    def pixels(self, inputs: Inputs) -> Sample:
        fill = -1.0 if self.model.is_of_lerobot_0_4 else 0.0
        pixels = [letterbox(p, self.image_size, centred=True, fill=fill) for p in inputs.pictures]
        return {"pixels": np.stack(pixels)}

    def prompt(self, task: str, state: Array) -> str:
        """The prompt's text, from the task and the normalised state."""
        return task if task.endswith("\n") else f"{task}\n"

    def text_ids(self, task: str, state: Array) -> Array:
        """The prompt's ids after BOS. `state` is raw."""
        return self.model.vocabulary.encode(self.prompt(task, self.normalized_state(state)))

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        assert state is not None
        vocabulary = self.model.vocabulary
        ids = np.append(vocabulary.id_of("<bos>"), self.text_ids(task, state))
        ids = self.truncated(ids, self.model.config["tokenizer_max_length"], vocabulary.settings)
        height, width = self.image_size
        images = len(sizes) * (height // PATCH) * (width // PATCH)
        segments = runs((Segment.IMAGE, images), (Segment.TEXT, len(ids)))
        return token_rows(ids, segments, "bidirectional") | self.scaled(state)


def cleaned(task: str) -> str:
    return task.strip().replace("_", " ").replace("\n", " ")


def prompt_with_state(task: str, state: Array) -> str:
    """pi0.5's prompt, with each normalised value as one of 256 bins."""
    bins = " ".join(map(str, np.digitize(state, _BIN_EDGES) - 1))
    return f"Task: {cleaned(task)}, State: {bins};\nAction: "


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
