"""SmolVLA's prefix: images, task and state. Its action tokens never enter the language model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from calib.contracts.processor import Size
from calib.contracts.sample import Inputs, Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.processing.resizing import letterbox
from calib.processing.robot import Robot, RobotProcessor

if TYPE_CHECKING:
    from calib.plugins.models.smolvla import SmolVLA


class SmolVLAProcessor(RobotProcessor):
    needs_every_camera = needs_sizes = False

    def __init__(self, model: "SmolVLA", robot: Robot) -> None:
        files, self._model = model.files, model
        super().__init__(robot, files.config["chunk_size"], files.padded_widths)
        cell = model.backbone["vision_config"]["patch_size"] * model.backbone["scale_factor"]
        width, height = files.config["resize_imgs_with_padding"]
        self._size, self._image_tokens = (height, width), (width // cell) * (height // cell)

    def pixels(self, inputs: Inputs) -> Sample:
        pixels = [letterbox(picture, self._size, centred=False) for picture in inputs.pictures]
        return {"pixels": np.stack(pixels)}

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        """All tokens see each other, except that no other token sees the state."""
        files, vocabulary = self._model.files, self._model.vocabulary
        ids = vocabulary.encode(task if task.endswith("\n") else f"{task}\n", special=True)
        ids = self.truncated(ids, files.prompt_length, vocabulary.settings)
        marks = int(files.config.get("add_image_special_tokens", False))
        image = [
            (Segment.TEXT, 2 * marks),
            (Segment.IMAGE, self._image_tokens),
            (Segment.TEXT, marks),
        ]
        # An empty camera's image tokens are masked out, but the marks around them are not.
        empty = min(files.config.get("empty_cameras", 0), files.camera_slots - len(sizes))
        text = (Segment.TEXT, 3 * marks * empty + len(ids))
        segments = runs(*image * len(sizes), text, (Segment.STATE, 1))
        blocks = {"attention_blocks": (1 + (segments == Segment.STATE)).astype(np.int32)}
        return token_rows(ids, segments, "bidirectional") | blocks | self.scaled(state)
