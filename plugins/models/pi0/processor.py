"""pi0's prefix: images and the task. Only the expert reads the state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from calib.contracts.processor import Size
from calib.contracts.sample import Inputs, Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.processing.resizing import letterbox
from calib.processing.robot import Robot, RobotProcessor

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0

PATCH = 14
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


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
