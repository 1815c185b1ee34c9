"""SmolVLA: SmolVLM reads images, task and state, and an action expert reads its keys and values."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Self

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.options import Options
from calib.contracts.dataset import Dataset
from calib.contracts.model import PolicyOptions
from calib.contracts.processor import Size
from calib.contracts.sample import Inputs, Sample, Segment, runs, token_rows
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.policy.model import PolicyModel
from calib.policy.robot_feed import RobotFeed
from calib.policy.statistics import StatisticsSource
from calib.processing.lerobot import DEFAULTS, LeRobotFiles
from calib.processing.resizing import letterbox
from calib.processing.robot import Robot, RobotProcessor
from calib.processing.text import Vocabulary, own_vocabulary

if TYPE_CHECKING:
    from calib.nn.network import Network

_BASE, _FOR_LIBERO = "lerobot/smolvla_base", "lerobot/smolvla_libero"
_DEFAULTS = {
    "vlm_model_name": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
    "num_vlm_layers": 16,
    "resize_imgs_with_padding": [512, 512],
    "tokenizer_max_length": 48,
    "attention_mode": "cross_attn",
    "num_steps": 10,
    **DEFAULTS,
}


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


class SmolVLAOptions(PolicyOptions):
    checkpoint: str | None = None
    base: str | None = None
    statistics: StatisticsSource = "auto"


class SmolVLA(PolicyModel):
    types = ("smolvla",)
    options: SmolVLAOptions
    base: Checkpoint
    vlm = "model.vlm_with_expert.vlm."

    def __init__(self, options: SmolVLAOptions) -> None:
        super().__init__(options)
        self.checkpoint = options.open_checkpoint(options.checkpoint or _BASE)
        self.config = self.checkpoint.config("smolvla", *self.types, defaults=_DEFAULTS)
        refused = ("adapt_to_pi_aloha", "use_delta_joint_actions_aloha")
        self.files = LeRobotFiles(self.checkpoint, self.config, refused=refused)
        if not self.config.get("resize_imgs_with_padding"):
            raise CalibError(
                f"{self.checkpoint.label} has no resize_imgs_with_padding, which is not supported. "
                "Use a checkpoint trained with it."
            )
        self.robot = self.files.robot()
        self.base = self.checkpoint.base(options.base, self.config["vlm_model_name"])
        self.backbone = self.base.config("smolvla's model.base", "smolvlm", "idefics3")
        self.vocabulary = own_vocabulary(self.checkpoint) or Vocabulary(self.base)
        self.width = self.backbone["text_config"]["hidden_size"]
        self.usual_steps = self.config["num_steps"]

    @classmethod
    def for_datasets(cls, options: Options, datasets: Sequence[Dataset]) -> Self:
        assert isinstance(options, SmolVLAOptions)
        if options.checkpoint is None:
            is_libero = all(d.convention and "libero" in d.convention.name for d in datasets)
            options = options.model_copy(update={"checkpoint": _FOR_LIBERO if is_libero else _BASE})
            log.info("Using the checkpoint %s.", options.checkpoint)
        return cls(options)

    @property
    def tensors(self) -> TensorIndex:
        vlm = self.vlm
        return TensorIndex(
            self.checkpoint,
            language=f"{vlm}model.text_model",
            lm_head=f"{vlm}lm_head.weight",
            parts={f"{vlm}model.vision_model.": "vision", f"{vlm}model.connector.": "connector"},
            unread=[f"{vlm}lm_head.*", "model.vlm_with_expert.lm_expert.embed_tokens.*"],
            keys_only=True,
            is_tied=ties_embeddings(self.backbone),
        )

    def processor(self, robot: str | None = None) -> SmolVLAProcessor:
        return SmolVLAProcessor(self, self.robot)

    def feed(self, dataset: Dataset) -> RobotFeed:
        return RobotFeed(
            dataset, self.robot, partial(SmolVLAProcessor, self), self.options.statistics
        )

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.smolvla.network import SmolVLANetwork

        return SmolVLANetwork(self, use)
