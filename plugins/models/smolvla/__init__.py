"""SmolVLA's prefix: images, task and state. Its action rows never enter the language model."""

from typing import TYPE_CHECKING

import numpy as np

from calib.base.errors import CalibError
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Model
from calib.contracts.sample import Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.lerobot_files import LeRobotFiles
from calib.plugins.models.common.prefix import PREFIX_DEFAULTS, PrefixFeed, PrefixOptions, truncated
from calib.plugins.models.common.robot import Robot
from calib.plugins.models.common.text import Vocabulary

if TYPE_CHECKING:
    from calib.contracts.language_model import LanguageModel

VLM = "model.vlm_with_expert.vlm.model."


_DEFAULTS = {
    "vlm_model_name": "HuggingFaceTB/SmolVLM2-500M-Video-Instruct",
    "num_vlm_layers": 16,
    "resize_imgs_with_padding": [512, 512],
    "tokenizer_max_length": 48,
    "attention_mode": "cross_attn",
    "num_steps": 10,
    **PREFIX_DEFAULTS,
}


class SmolVLA(Model):
    options: PrefixOptions
    checkpoint: Checkpoint
    base: Checkpoint

    def __init__(self, options: PrefixOptions) -> None:
        super().__init__(options)
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.config = self.checkpoint.config("smolvla", "smolvla", defaults=_DEFAULTS)
        self.files = LeRobotFiles(self.checkpoint, self.config)
        self.files.refuse("adapt_to_pi_aloha", "use_delta_joint_actions_aloha")
        if not self.config.get("resize_imgs_with_padding"):
            raise CalibError(
                f"{options.checkpoint} has no resize_imgs_with_padding, which is not supported. "
                "Use a checkpoint trained with it."
            )
        self.robot = self.files.robot()
        backbone = options.base or self.config["vlm_model_name"]
        self.base = Checkpoint(backbone, key="model.base")
        self.backbone = self.base.config("smolvla's model.base", "smolvlm", "idefics3")
        self.vocabulary = self.files.own_vocabulary() or Vocabulary(self.base)

    @property
    def width(self) -> int:
        return int(self.backbone["text_config"]["hidden_size"])

    def prefix(self, robot: Robot, task: str, state: Array, cameras: int) -> Sample:
        """All rows see each other, except that only the state row sees the state row."""
        ids = self.vocabulary.encode(task if task.endswith("\n") else f"{task}\n", special=True)
        ids = truncated(ids, self.files, self.vocabulary)
        cell = self.backbone["vision_config"]["patch_size"] * self.backbone["scale_factor"]
        width, height = self.config["resize_imgs_with_padding"]
        marks = int(self.config.get("add_image_special_tokens", False))
        image = [(Segment.TEXT, 2 * marks), (Segment.IMAGE, (width // cell) * (height // cell))]
        # An empty camera's image rows are masked out, but the marks around them are not.
        empty = min(self.config.get("empty_cameras", 0), self.files.camera_slots - cameras)
        segments = runs(
            *[*image, (Segment.TEXT, marks)] * cameras,
            (Segment.TEXT, 3 * marks * empty + len(ids)),
            (Segment.STATE, 1),
        )
        blocks = (1 + (segments == Segment.STATE)).astype(np.int32)
        rows = token_rows(ids, segments, "bidirectional")
        return rows | {"attention_blocks": blocks, "state": robot.state(state)}

    def feed(self, dataset: Dataset) -> Feed:
        return PrefixFeed(dataset, self.files, self.robot, self.options.statistics, self.prefix)

    def fetch_weights(self) -> None:
        self.checkpoint.fetch(
            [f"{VLM}vision", f"{VLM}connector", f"{VLM}text_model.embed", "model.state"]
        )

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.plugins.models.smolvla.network import SmolVLAEmbedder

        return SmolVLAEmbedder(self, runtime)

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.plugins.models.smolvla.network import SmolVLADecoder

        return SmolVLADecoder(self, device)
