"""pi0.5's prefix: images, and a prompt that spells out the task and the state."""

from collections.abc import Sequence

import numpy as np

from calib.contracts.processor import Size
from calib.contracts.sample import Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.processing.lerobot import LeRobotFiles
from calib.processing.robot import Robot, RobotProcessor, padded
from calib.processing.text import Vocabulary

PATCH = 14
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Pi05Processor(RobotProcessor):
    needs_every_camera = False

    def __init__(
        self, robot: Robot, files: LeRobotFiles, vocabulary: Vocabulary, pads_state: bool
    ) -> None:
        super().__init__(robot, files.config["chunk_size"], files.padded_widths)
        self._vocabulary, self._most, self._pads_state = vocabulary, files.prompt_length, pads_state
        height, width = files.config["image_resolution"]
        self.image_size: Size = height, width

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        vocabulary, scaled = self._vocabulary, self.scaled(state)
        spelled = (
            padded(scaled["state"], self.padded_widths[0]) if self._pads_state else scaled["state"]
        )
        bins = " ".join(map(str, np.digitize(spelled, _BIN_EDGES) - 1))
        task = task.strip().replace("_", " ").replace("\n", " ")
        text = vocabulary.encode(f"Task: {task}, State: {bins};\nAction: ")
        ids = np.append(vocabulary.id_of("<bos>"), text)
        ids = self.truncated(ids, self._most, vocabulary.settings)
        height, width = self.image_size
        images = len(sizes) * (height // PATCH) * (width // PATCH)
        segments = runs((Segment.IMAGE, images), (Segment.TEXT, len(ids)))
        return token_rows(ids, segments, "bidirectional") | scaled
