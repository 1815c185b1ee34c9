"""pi0's prefix: images and the task. Only the expert reads the state."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from calib.contracts.processor import Size
from calib.contracts.sample import Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.processing.robot import Robot, RobotProcessor

if TYPE_CHECKING:
    from calib.plugins.models.pi0 import Pi0

PATCH = 14


class Pi0Processor(RobotProcessor):
    needs_every_camera = False

    def __init__(self, robot: Robot, model: "Pi0") -> None:
        super().__init__(robot, model.config["chunk_size"], model.files.padded_widths)
        self.model, self._most = model, model.files.prompt_length
        height, width = model.config["image_resolution"]
        self.image_size: Size = height, width

    def prompt(self, task: str, state: Array) -> str:
        """`state` is normalised."""
        return task if task.endswith("\n") else f"{task}\n"

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        vocabulary, scaled = self.model.vocabulary, self.scaled(state)
        text = vocabulary.encode(self.prompt(task, scaled["state"]))
        ids = np.append(vocabulary.id_of("<bos>"), text)
        ids = self.truncated(ids, self._most, vocabulary.settings)
        height, width = self.image_size
        images = len(sizes) * (height // PATCH) * (width // PATCH)
        segments = runs((Segment.IMAGE, images), (Segment.TEXT, len(ids)))
        return token_rows(ids, segments, "bidirectional") | scaled
