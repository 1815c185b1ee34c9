"""SmolVLM's chat prompt and its tiles. Its answer is the logits of the next token."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from calib.contracts.processor import Processor, Size
from calib.contracts.sample import Sample, Segment, token_rows
from calib.files.arrays import Array
from calib.processing.text import Vocabulary, render_chat

QUESTION = "What action should the robot take to {task}?"
_IMAGE = "<image>"
_TILE = f"<fake_token_around_image><global-img>{_IMAGE}<fake_token_around_image>"


class SmolVLMProcessor(Processor):
    answer = "logits"
    needs_every_camera = needs_sizes = False

    def __init__(
        self,
        cameras: Sequence[str],
        vocabulary: Vocabulary,
        template: str,
        images: Mapping[str, Any],
        cell: int,
    ) -> None:
        """`cell` is the side, in pixels, of what one image row stands for."""
        self.cameras, self._vocabulary, self._template = cameras, vocabulary, template
        self._images, self._side = images, images["max_image_size"]["longest_edge"]
        self._image_tokens = (self._side // cell) ** 2

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        vocabulary = self._vocabulary
        question = {"type": "text", "text": QUESTION.format(task=task)}
        turn = {"role": "user", "content": [*[{"type": "image"}] * len(sizes), question]}
        text = render_chat(self._template, [turn], answer=True).replace(_IMAGE, _TILE)
        ids = vocabulary.repeated(
            vocabulary.encode(text), _IMAGE, [self._image_tokens] * len(sizes)
        )
        is_image = ids == vocabulary.id_of(_IMAGE)
        return token_rows(ids, np.where(is_image, Segment.IMAGE, Segment.TEXT), "causal")

    def picture(self, frame: Array) -> Array:
        """The processor resizes twice even when it makes no tiles, and that shows in the pixels."""
        settings, image = self._images, Image.fromarray(frame)
        longest, ratio = settings["size"]["longest_edge"], image.width / image.height
        other = int(longest / ratio) if ratio >= 1 else int(longest * ratio)
        other = max(1, other + other % 2)
        if settings.get("do_resize", True):
            size = (longest, other) if ratio >= 1 else (other, longest)
            image = image.resize(size, settings["resample"])
        return np.asarray(image.resize((self._side, self._side), settings["resample"]))
