"""SmolVLM's chat prompt and its tiles. Its answer is the logits of the next token."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from calib.contracts.processor import Processor, Size
from calib.contracts.sample import Sample, Segment, token_rows
from calib.files.arrays import Array
from calib.processing.text import render_chat

if TYPE_CHECKING:
    from calib.plugins.models.smolvlm import SmolVLM

QUESTION = "What action should the robot take to {task}?"
_IMAGE = "<image>"
_TILE = f"<fake_token_around_image><global-img>{_IMAGE}<fake_token_around_image>"


class SmolVLMProcessor(Processor):
    answer = "logits"
    needs_every_camera = needs_sizes = False

    def __init__(self, model: "SmolVLM", cameras: Sequence[str]) -> None:
        self._model, self.cameras = model, cameras
        self._side = model.images["max_image_size"]["longest_edge"]
        cell = model.config["vision_config"]["patch_size"] * model.config["scale_factor"]
        self._image_tokens = (self._side // cell) ** 2

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        vocabulary = self._model.vocabulary
        question = {"type": "text", "text": QUESTION.format(task=task)}
        turn = {"role": "user", "content": [*[{"type": "image"}] * len(sizes), question]}
        text = render_chat(self._model.template, [turn], answer=True).replace(_IMAGE, _TILE)
        ids = vocabulary.repeated(
            vocabulary.encode(text), _IMAGE, [self._image_tokens] * len(sizes)
        )
        is_image = ids == vocabulary.id_of(_IMAGE)
        return token_rows(ids, np.where(is_image, Segment.IMAGE, Segment.TEXT), "causal")

    def picture(self, frame: Array) -> Array:
        """The processor resizes twice even when it makes no tiles, and that shows in the pixels."""
        settings, image = self._model.images, Image.fromarray(frame)
        longest, ratio = settings["size"]["longest_edge"], image.width / image.height
        other = int(longest / ratio) if ratio >= 1 else int(longest * ratio)
        other = max(1, other + other % 2)
        if settings.get("do_resize", True):
            size = (longest, other) if ratio >= 1 else (other, longest)
            image = image.resize(size, settings["resample"])
        return np.asarray(image.resize((self._side, self._side), settings["resample"]))
