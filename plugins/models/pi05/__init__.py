"""pi0.5's prefix: images, and a prompt that spells out the task and the state."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from PIL import Image

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Model, Moment
from calib.contracts.sample import Sample, Segment, runs, token_rows
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.lerobot_files import LeRobotFiles
from calib.plugins.models.common.prefix import PREFIX_DEFAULTS, PrefixFeed, PrefixOptions, truncated
from calib.plugins.models.common.robot import Robot, padded
from calib.plugins.models.common.text import Vocabulary

if TYPE_CHECKING:
    from calib.contracts.language_model import LanguageModel

PATCH = 14
_TOKENIZER = "google/paligemma-3b-pt-224"
_DEFAULTS = {
    "paligemma_variant": "gemma_2b",
    "image_resolution": [224, 224],
    "tokenizer_max_length": 200,
    "num_inference_steps": 10,
    **PREFIX_DEFAULTS,
}
_WIDTHS = {"gemma_2b": 2048, "gemma_300m": 1024}
_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]
_ACTQUANT_CAMERAS, _ACTQUANT_SIDE, _ACTQUANT_HORIZON = 3, 224, 50


class Pi05Options(PrefixOptions):
    prompt_style: Literal["current", "lerobot_0_4"] = "current"


class Pi05(Model):
    options: Pi05Options
    checkpoint: Checkpoint

    def __init__(self, options: Pi05Options) -> None:
        super().__init__(options)
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.config = self.checkpoint.config("pi05", "pi05", defaults=_DEFAULTS)
        self.files = LeRobotFiles(self.checkpoint, self.config)
        self.files.refuse(
            "use_visual_memory", "use_proprioceptive_memory", "rtc_training_max_delay"
        )
        if "_v04" in options.checkpoint and options.prompt_style == "current":
            warn(
                f"By its name {options.checkpoint} was trained with LeRobot 0.4, whose prompt "
                "differs. This set is what today's LeRobot feeds it; to deploy with 0.4, set "
                "model.prompt_style=lerobot_0_4."
            )
        self.robot = self.files.robot()
        vocabulary = self.files.own_vocabulary()
        if vocabulary is None:
            named = self.files.step("tokenizer_processor").get("tokenizer_name") or _TOKENIZER
            self.base = Checkpoint(options.base or named, key="model.base")
            vocabulary = Vocabulary(self.base)
        self.vocabulary = vocabulary

    @cached_property
    def root(self) -> str:
        """The prefix of every tensor. Checkpoints converted from openpi have none."""
        return "model." if any(n.startswith("model.") for n in self.checkpoint.weight_map) else ""

    @property
    def paligemma(self) -> str:
        return f"{self.root}paligemma_with_expert.paligemma."

    @cached_property
    def width(self) -> int:
        """From the weights where they are at hand, since no configuration gives sizes."""
        source = self.checkpoint.source
        if source.commit is None and any(
            n.startswith("model.safetensors") for n in source.walk(depth=1)
        ):
            return self.checkpoint.tensor(
                f"{self.paligemma}model.multi_modal_projector.linear.bias"
            ).shape[0]
        return _WIDTHS[self.config["paligemma_variant"]]

    def prefix(self, robot: Robot, task: str, state: Array, cameras: int) -> Sample:
        normalized = spelled = robot.state(state)
        if self.options.prompt_style == "lerobot_0_4":
            spelled = padded(normalized, self.config["max_state_dim"])
        bins = " ".join(map(str, np.digitize(spelled, _BIN_EDGES) - 1))
        task = task.strip().replace("_", " ").replace("\n", " ")
        text = self.vocabulary.encode(f"Task: {task}, State: {bins};\nAction: ")
        ids = truncated(
            np.append(self.vocabulary.id_of("<bos>"), text), self.files, self.vocabulary
        )
        height, width = self.config["image_resolution"]
        images = cameras * (height // PATCH) * (width // PATCH)
        segments = runs((Segment.IMAGE, images), (Segment.TEXT, len(ids)))
        return token_rows(ids, segments, "bidirectional") | {"state": normalized}

    def feed(self, dataset: Dataset) -> Feed:
        feed = Pi05Feed(dataset, self.files, self.robot, self.options.statistics, self.prefix)
        feed.layout["prompt_style"] = self.options.prompt_style
        return feed

    def fetch_weights(self) -> None:
        parts = ("model.vision", "model.multi_modal", "model.language_model.embed", "lm_head")
        self.checkpoint.fetch(self.paligemma + part for part in parts)

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.plugins.models.pi05.network import Pi05Embedder

        return Pi05Embedder(self, runtime)

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.plugins.models.pi05.network import Pi05Decoder

        return Pi05Decoder(self, device)


class Pi05Feed(PrefixFeed):
    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        """ActQuant takes raw values, and a camera that its reader masks out is all zeros."""
        if len(frames) != _ACTQUANT_CAMERAS - 1:
            raise CalibError(
                f"ActQuant reads two cameras for pi0.5, not {len(frames)}. "
                "Choose them with dataset.cameras=[MAIN,WRIST]."
            )
        size = (_ACTQUANT_SIDE, _ACTQUANT_SIDE)
        pixels = [
            np.asarray(Image.fromarray(f).resize(size, Image.Resampling.BILINEAR)) for f in frames
        ]
        actions, _ = self.actions(moment, max(self.chunk, _ACTQUANT_HORIZON))
        return {
            "pixel_values": np.stack([*pixels, np.zeros_like(pixels[0])]),
            "state": self.state(moment).astype(np.float32),
            "gt_actions": actions.astype(np.float32),
        }
