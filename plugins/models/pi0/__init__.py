"""pi0: PaliGemma reads images and a prompt, and an action expert reads its keys and values."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.contracts.dataset import Dataset
from calib.contracts.model import ModelOptions, Moment
from calib.contracts.sample import Sample
from calib.contracts.tensor_index import TensorIndex, Use
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.pi0.processor import Pi0Processor
from calib.policy.model import PolicyModel
from calib.policy.robot_feed import RobotFeed, StatisticsSource
from calib.processing.lerobot import DEFAULTS, LeRobotFiles
from calib.processing.robot import Robot
from calib.processing.text import Vocabulary

if TYPE_CHECKING:
    from calib.nn.network import Network

_TOKENIZER = "google/paligemma-3b-pt-224"
_DEFAULTS = {
    "paligemma_variant": "gemma_2b",
    "image_resolution": [224, 224],
    "num_inference_steps": 10,
    **DEFAULTS,
}
_REFUSED = ("use_visual_memory", "use_proprioceptive_memory", "rtc_training_max_delay")
_WIDTHS = {"gemma_2b": 2048, "gemma_300m": 1024}


class Pi0Options(ModelOptions):
    base: str | None = None
    statistics: StatisticsSource = "auto"
    prompt_style: Literal["auto", "current", "lerobot_0_4"] = "auto"


class Pi0(PolicyModel):
    types: ClassVar[Sequence[str]] = ("pi0",)
    options: Pi0Options
    prompt_length = 48
    own_steps: ClassVar[Sequence[str]] = ()

    def __init__(self, options: Pi0Options) -> None:
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        defaults = _DEFAULTS | {"tokenizer_max_length": self.prompt_length}
        self.config = self.checkpoint.config(self.family, *self.types, defaults=defaults)
        if "proj_width" in self.config:
            raise CalibError(
                f"{self.checkpoint.label} is of LeRobot 0.3's pi0, which has other tensors and "
                "pads images otherwise. Use one that LeRobot 0.4 or later saved."
            )
        self.files = LeRobotFiles(
            self.checkpoint, self.config, own_steps=self.own_steps, refused=_REFUSED
        )
        if options.prompt_style == "auto":
            options = options.model_copy(update={"prompt_style": self._style_of_training()})
        super().__init__(options)
        self.robot = self.files.robot()
        vocabulary = self.files.own_vocabulary()
        if vocabulary is None:
            named = self.files.step("tokenizer_processor").get("tokenizer_name") or _TOKENIZER
            self.base = self.checkpoint.base(options.base, named)
            vocabulary = Vocabulary(self.base)
        self.vocabulary = vocabulary

    @property
    def is_of_lerobot_0_4(self) -> bool:
        return self.options.prompt_style == "lerobot_0_4"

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
        is_local = self.checkpoint.has_weights and self.checkpoint.source.commit is None
        usual = None if is_local else _WIDTHS.get(self.config["paligemma_variant"])
        return usual or self.tensors.shape(self.tensors.table)[1]

    @property
    def tensors(self) -> TensorIndex:
        vlm = f"{self.paligemma}model."
        return TensorIndex(
            self.checkpoint,
            language=f"{vlm}language_model",
            lm_head=f"{self.paligemma}lm_head.weight",
            parts={f"{vlm}vision_tower.": "vision", f"{vlm}multi_modal_projector.": "connector"},
        )

    def processor(self, robot: str | None = None) -> Pi0Processor:
        return self._processor(self.robot)

    def feed(self, dataset: Dataset) -> RobotFeed:
        feed = Pi0Feed(dataset, self.robot, self._processor, self.options.statistics)
        feed.layout["prompt_style"] = self.options.prompt_style
        return feed

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.pi0.network import Pi0Network

        return Pi0Network(self, use)

    def _processor(self, robot: Robot) -> Pi0Processor:
        return Pi0Processor(robot, self)

    def _style_of_training(self) -> str:
        """No file records LeRobot's version, but a step for relative actions rules out 0.4."""
        is_named_so = re.search(r"[_-]v04\d", self.checkpoint.label)
        if not is_named_so or self.files.relative_step is not None:
            return "current"
        log.info(
            "By its name %s was trained with LeRobot 0.4, so it gets that version's inputs. "
            "For what a later LeRobot feeds it, set model.prompt_style=current.",
            self.checkpoint.label,
        )
        return "lerobot_0_4"


class Pi0Feed(RobotFeed):
    processor: Pi0Processor

    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        return self.raw_inputs(moment, frames, self.processor.image_size)
