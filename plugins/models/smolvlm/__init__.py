"""SmolVLM with one tile per camera: not a policy, but real weights that run anywhere."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from calib.contracts.dataset import Dataset
from calib.contracts.engine import Loop
from calib.contracts.model import ModelOptions
from calib.contracts.processor import Processor, Size
from calib.contracts.sample import Sample, Segment, token_rows
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.files.arrays import Array
from calib.policy.feed import PolicyFeed
from calib.policy.model import PolicyModel
from calib.policy.needs import any_cameras
from calib.processing.text import Vocabulary, read_chat_template, render_chat

if TYPE_CHECKING:
    from calib.nn.network import Network

QUESTION = "What action should the robot take to {task}?"
_IMAGE = "<image>"
_TILE = f"<fake_token_around_image><global-img>{_IMAGE}<fake_token_around_image>"
_SLOTS = ("image", "wrist_image", "second_wrist_image")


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


class SmolVLM(PolicyModel):
    types = ("idefics3", "smolvlm")
    answer_tokens = 7
    options: ModelOptions

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.checkpoint = options.open_checkpoint(options.checkpoint)
        self.config = self.checkpoint.config("smolvlm", *self.types)
        self.images = self.checkpoint.json("preprocessor_config.json")
        self.vocabulary = Vocabulary(self.checkpoint)
        self.template = read_chat_template(self.checkpoint)
        self.width = self.config["text_config"]["hidden_size"]

    @property
    def tensors(self) -> TensorIndex:
        return TensorIndex(
            self.checkpoint,
            language="model.text_model",
            lm_head="lm_head.weight",
            parts={"model.vision_model.": "vision", "model.connector.": "connector"},
            unread=(),
            is_tied=ties_embeddings(self.config),
        )

    def processor(self, robot: str | None = None) -> SmolVLMProcessor:
        processor = SmolVLMProcessor(self, _SLOTS)
        processor.spare_cameras = processor.cameras
        return processor

    def feed(self, dataset: Dataset) -> PolicyFeed:
        feed = PolicyFeed(dataset, any_cameras(dataset))
        # Its observations must suit the loaded policy, which knows no dataset's names.
        slots = [*_SLOTS, *list(feed.cameras)[len(_SLOTS) :]][: len(feed.cameras)]
        feed.processor = SmolVLMProcessor(self, slots)
        feed.processor.aliases = dict(zip(feed.cameras, slots, strict=True))
        return feed

    def loop(self, use: Use, sample: Sample) -> Loop:
        """The next token's logits come from `prefill`. Steps only decode a longer answer."""
        return Loop(())

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.smolvlm.network import SmolVLMNetwork

        return SmolVLMNetwork(self, use)
