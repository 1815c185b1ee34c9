"""SmolVLM with one tile per camera: not a policy, but real weights that run anywhere."""

from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Model, ModelOptions, Moment
from calib.contracts.sample import Sample, Segment, token_rows
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.needs import any_cameras
from calib.plugins.models.common.text import Vocabulary, read_chat_template, render_chat

if TYPE_CHECKING:
    from calib.contracts.language_model import LanguageModel

QUESTION = "What action should the robot take to {task}?"
_IMAGE = "<image>"
_TILE = f"<fake_token_around_image><global-img>{_IMAGE}<fake_token_around_image>"


class SmolVLM(Model):
    options: ModelOptions
    checkpoint: Checkpoint

    def __init__(self, options: ModelOptions) -> None:
        super().__init__(options)
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.config = self.checkpoint.config("smolvlm", "idefics3", "smolvlm")
        self.images = self.checkpoint.json("preprocessor_config.json")
        self.vocabulary = Vocabulary(self.checkpoint)
        self.template = read_chat_template(self.checkpoint)

    @property
    def width(self) -> int:
        return int(self.config["text_config"]["hidden_size"])

    def prompt(self, task: str, cameras: int) -> Sample:
        question = {"type": "text", "text": QUESTION.format(task=task)}
        turn = {"role": "user", "content": [*[{"type": "image"}] * cameras, question]}
        text = render_chat(self.template, [turn], answer=True).replace(_IMAGE, _TILE)
        side = self.images["max_image_size"]["longest_edge"]
        rows = (
            side // self.config["vision_config"]["patch_size"] // self.config["scale_factor"]
        ) ** 2
        ids = self.vocabulary.repeated(self.vocabulary.encode(text), _IMAGE, [rows] * cameras)
        is_image = ids == self.vocabulary.id_of(_IMAGE)
        return token_rows(ids, np.where(is_image, Segment.IMAGE, Segment.TEXT), "causal")

    def feed(self, dataset: Dataset) -> Feed:
        return SmolVLMFeed(self, dataset)

    def fetch_weights(self) -> None:
        self.checkpoint.fetch(["model.vision_model.", "model.connector.", "model.text_model.embed"])

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.plugins.models.smolvlm.network import SmolVLMEmbedder

        return SmolVLMEmbedder(self, runtime)

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.plugins.models.smolvlm.network import SmolVLMDecoder

        return SmolVLMDecoder(self, device)


class SmolVLMFeed(Feed):
    def __init__(self, model: SmolVLM, dataset: Dataset) -> None:
        super().__init__(dataset, any_cameras(dataset))
        self._model = model

    def prepare(self, moment: Moment) -> Sample:
        return self._model.prompt(moment.task, len(self.cameras))

    def picture(self, frame: Array) -> Array:
        """The processor resizes twice even when it makes no tiles, and that shows in the pixels."""
        settings, image = self._model.images, Image.fromarray(frame)
        longest, side = settings["size"]["longest_edge"], settings["max_image_size"]["longest_edge"]
        ratio = image.width / image.height
        other = int(longest / ratio) if ratio >= 1 else int(longest * ratio)
        other = max(1, other + other % 2)
        if settings.get("do_resize", True):
            image = image.resize(
                (longest, other) if ratio >= 1 else (other, longest), settings["resample"]
            )
        return np.asarray(image.resize((side, side), settings["resample"]))
