"""pi0: PaliGemma reads images and a prompt, and an action expert reads its keys and values."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

from pydantic import field_validator

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.contracts.dataset import Dataset
from calib.contracts.model import ModelOptions
from calib.contracts.tensor_index import TensorIndex, Use
from calib.files import openpi
from calib.files.documents import read_json
from calib.plugins.models.pi0.openpi_files import OpenpiFiles, OpenpiSettings
from calib.plugins.models.pi0.processor import AlohaProcessor, OpenpiProcessor, Pi0Processor
from calib.policy.model import PolicyModel
from calib.policy.robot_feed import RobotFeed
from calib.policy.statistics import StatisticsSource
from calib.processing.lerobot import DEFAULTS, LeRobotFiles
from calib.processing.robot import Robot
from calib.processing.text import Vocabulary, own_vocabulary

if TYPE_CHECKING:
    from calib.nn.network import Network

_TOKENIZER = "google/paligemma-3b-pt-224"
_DEFAULTS = {
    "paligemma_variant": "gemma_2b",
    "image_resolution": [224, 224],
    "num_inference_steps": 10,
    **DEFAULTS,
}
_REFUSED = ("use_visual_memory", "use_proprioceptive_memory")
_TRAINING_CONFIG = "train_config.json"
_TRAINER_KEYS = {"dataset", "policy", "steps", "use_policy_training_preset"}
"""A file without these keys was not written by LeRobot's trainer, so it tells no version."""
_WIDTHS = {"gemma_2b": 2048, "gemma_300m": 1024}


class Pi0Options(ModelOptions):
    base: str | None = None
    statistics: StatisticsSource = "auto"
    prompt_style: Literal["auto", "current", "lerobot_0_4"] = "auto"
    openpi_config: str | None = None
    openpi: OpenpiSettings | None = None

    @field_validator("openpi", mode="before")
    @classmethod
    def _explained_by_its_own_keys(cls, value: object) -> object:
        return OpenpiSettings.parse(value, "model.openpi") if isinstance(value, dict) else value


class Pi0(PolicyModel):
    types: ClassVar[Sequence[str]] = ("pi0",)
    options: Pi0Options
    prompt_length = 48
    own_steps: ClassVar[Sequence[str]] = ()
    lerobot_processor = Pi0Processor

    def __init__(self, options: Pi0Options) -> None:
        super().__init__(options)
        self.checkpoint = options.open_checkpoint(options.checkpoint)
        self.is_openpi = openpi.is_pytorch(self.checkpoint)
        self._robot: Robot | CalibError = (
            self._read_openpi() if self.is_openpi else self._read_lerobot()
        )
        self.variant = "openpi" if self.is_openpi else None
        self.usual_steps = self.config["num_inference_steps"]

    @property
    def robot(self) -> Robot:
        """An openpi checkpoint that needs keys can still be inspected, so its refusal waits."""
        if isinstance(self._robot, CalibError):
            raise self._robot
        return self._robot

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
    def width(self) -> int:  # type: ignore[override]
        """It is read from the weights where they are at hand, since no configuration gives
        sizes."""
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
            unread=self._unread,
            keys_only=True,
        )

    @property
    def _unread(self) -> list[str]:
        """LeRobot's pi0.5 also skips the tensors that only pi0 has."""
        expert = f"{self.root}paligemma_with_expert.gemma_expert"
        tables = [
            f"{self.paligemma}lm_head.*",
            f"{expert}.lm_head.*",
            f"{expert}.model.embed_tokens.*",
        ]
        of_pi0 = [f"{self.root}state_proj.*", f"{expert}.model.*norm.weight"]
        return tables + (of_pi0 if "pi05" in self.types else [])

    def processor(self, robot: str | None = None) -> Pi0Processor:
        return self._processor(self.robot)

    def feed(self, dataset: Dataset) -> RobotFeed:
        robot, statistics = self.robot, self.options.statistics
        if self.is_openpi and statistics == "dataset":
            raise CalibError(
                "An openpi checkpoint's statistics describe the data after its training config's "
                "transforms, so the dataset's do not replace them. Leave out model.statistics."
            )
        feed = RobotFeed(dataset, robot, self._processor, statistics)
        feed.raw_size = tuple(self.config["image_resolution"])
        feed.layout["prompt_style"] = self.options.prompt_style
        return feed

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.pi0.network import Pi0Network

        return Pi0Network(self, use)

    def _processor(self, robot: Robot) -> Pi0Processor:
        if (settings := self.options.openpi) is None:
            return self.lerobot_processor(robot, self)
        kind = AlohaProcessor if settings.adapt_to_pi else OpenpiProcessor
        return kind(robot, self, spells_state=bool(settings.discrete_state_input))

    def _read_lerobot(self) -> Robot:
        checkpoint, options = self.checkpoint, self.options
        defaults = _DEFAULTS | {"tokenizer_max_length": self.prompt_length}
        self.config = checkpoint.config(self.family, *self.types, defaults=defaults)
        if "proj_width" in self.config:
            raise CalibError(
                f"{checkpoint.label} is of LeRobot 0.3's pi0, which has other tensors and "
                "pads images otherwise. Use one that LeRobot 0.4 or later saved."
            )
        if options.openpi_config or options.openpi:
            raise CalibError(
                f"{checkpoint.label} is LeRobot's, and its own files say how it is run. "
                "Leave out model.openpi_config and model.openpi."
            )
        self.files = LeRobotFiles(
            checkpoint, self.config, own_steps=self.own_steps, refused=_REFUSED
        )
        self.config["tokenizer_max_length"] = self.files.prompt_length
        if options.prompt_style == "auto":
            self.options = options.model_copy(update={"prompt_style": self._style_of_training()})
        robot = self.files.robot()
        self._read_vocabulary(self.files.step("tokenizer_processor").get("tokenizer_name"))
        return robot

    def _read_openpi(self) -> Robot | CalibError:
        checkpoint, options = self.checkpoint, self.options
        if options.prompt_style != "auto":
            raise CalibError(
                f"{checkpoint.label} is in openpi's layout, and gets openpi's prompt. "
                "Leave out model.prompt_style."
            )
        if openpi.has_weights_at_hand(checkpoint) and (
            (found := openpi.family(checkpoint, None)) not in self.types
        ):
            raise CalibError(
                f"{checkpoint.label} is openpi's {found}, which model={self.family} does not read. "
                f"Use model={found}."
            )
        files = OpenpiFiles(checkpoint, "pi05" in self.types, self.prompt_length)
        self.config = files.sizes
        try:
            settings, robot = files.settle(
                options.openpi_config, options.openpi or OpenpiSettings()
            )
        except CalibError as refusal:
            return refusal
        # Sets and compact policies record the options, and so need none of this to be found again.
        self.options = options.model_copy(update={"openpi": settings})
        self.config["chunk_size"] = settings.action_horizon
        self.config["tokenizer_max_length"] = settings.max_token_len
        self._read_vocabulary(None)
        return robot

    def _read_vocabulary(self, named: str | None) -> None:
        vocabulary = own_vocabulary(self.checkpoint)
        if vocabulary is None:
            self.base = self.checkpoint.base(self.options.base, named or _TOKENIZER)
            vocabulary = Vocabulary(self.base)
        self.vocabulary = vocabulary

    def _style_of_training(self) -> str:
        """No file names LeRobot's version. But its trainer saves all of its settings, and
        `cudnn_deterministic` came with 0.5.0, the release that changed these inputs."""
        source = self.checkpoint.source  # The options keep the answer, so the file is not counted.
        if not source.has(_TRAINING_CONFIG):
            if "use_relative_actions" not in self.config:  # Every version from 0.5.1 on saves it.
                log.info(
                    "%s has no %s, so it gets the inputs that LeRobot gives it today. If LeRobot "
                    "0.4 trained it, set model.prompt_style=lerobot_0_4.",
                    self.checkpoint.label,
                    _TRAINING_CONFIG,
                )
            return "current"
        settings = read_json(source.path(_TRAINING_CONFIG))
        if "cudnn_deterministic" in settings or not settings.keys() >= _TRAINER_KEYS:
            return "current"
        log.info(
            "By its %s, %s was trained with LeRobot 0.4, so it gets that version's inputs. "
            "For what a later LeRobot feeds it, set model.prompt_style=current.",
            _TRAINING_CONFIG,
            self.checkpoint.label,
        )
        return "lerobot_0_4"
