"""EO-1: one Qwen2.5-VL decoder that reads images, a state token and noisy action tokens.

Its two kinds of checkpoint, native and LeRobot's, are read into one set of names.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.engine import Loop
from calib.contracts.model import ModelOptions, Moment
from calib.contracts.sample import Sample
from calib.contracts.sampler import Pick
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.plugins.models.eo1.processor import ADDED_BY_LEROBOT, EO1Processor
from calib.plugins.models.eo1.robots import Robots
from calib.policy.model import PolicyModel
from calib.policy.needs import any_cameras, require_width
from calib.policy.robot_feed import RobotFeed
from calib.policy.statistics import StatisticsSource
from calib.processing.lerobot import LeRobotFiles
from calib.processing.qwen_images import CHAT_TEMPLATE, ImageSettings
from calib.processing.text import Vocabulary, read_chat_template

if TYPE_CHECKING:
    from calib.nn.network import Network

_ACTIVATIONS = ("linear", "relu", "gelu", "silu", "tanh")
_OWN_STEPS = ("eo1_conversation_template_processor", "eo1_qwen_processor")
_VIDEO_SETTINGS = "video_preprocessor_config.json"
_DEFAULT_VIDEO_FPS = 2.0


class EO1Options(ModelOptions):
    base: str | None = None
    robot: str | None = None
    layout: Literal["inference", "training"] = "inference"
    flow_time: Annotated[float, Field(ge=0, le=1)] | None = None
    statistics: StatisticsSource = "auto"


class EO1(PolicyModel):
    types = ("eo1",)
    robot_option = "robot"
    options: EO1Options

    def __init__(self, options: EO1Options) -> None:
        super().__init__(options)
        self.checkpoint = options.open_checkpoint(options.checkpoint)
        config = self.config = self.checkpoint.config("eo1", *self.types)
        if config.get("action_act", "linear") not in _ACTIVATIONS:
            raise CalibError(
                f"{self.checkpoint.label} has action_act={config['action_act']}, which is not "
                f"supported. Use a checkpoint with one of: {', '.join(_ACTIVATIONS)}."
            )
        self.is_native = "model_type" in config
        self.root = "" if self.is_native else "model."
        self.base = (
            None if self.is_native else self.checkpoint.base(options.base, config["vlm_base"])
        )
        texts = self.base or self.checkpoint
        backbone = self._backbone = config.get("vlm_config") or texts.json("config.json")
        self.text_config = backbone.get("text_config") or backbone
        self.vision_config = backbone["vision_config"]
        self.vocabulary = Vocabulary(texts, added=[] if self.is_native else ADDED_BY_LEROBOT)
        self.template = read_chat_template(texts, CHAT_TEMPLATE)
        self.images = self.videos = ImageSettings.read(texts.json("preprocessor_config.json"))
        if texts.has(_VIDEO_SETTINGS):
            self.videos = ImageSettings.read(texts.json(_VIDEO_SETTINGS))
        self.has_message_recipe = False
        """Whether LeRobot rendered its training messages by a recipe."""
        if self.is_native:
            settings = self.checkpoint.json("processor_config.json").get("robot_config") or {}
            self.chunk = settings.get("action_chunk_size") or config["action_chunk_size"]
            state_width = settings.get("max_state_dim") or config["max_action_dim"]
        else:
            files = LeRobotFiles(self.checkpoint, config, own_steps=_OWN_STEPS)
            self._only_robot = files.robot()
            self.has_message_recipe = bool(
                files.step("render_training_messages_processor").get("recipe")
            )
            settings, self.chunk, state_width = {}, config["chunk_size"], config["max_state_dim"]
            limits = {f"{end}_pixels": config.get(f"image_{end}_pixels") for end in ("min", "max")}
            self.images = replace(self.images, **{k: v for k, v in limits.items() if v})
        self._robots = Robots(settings, self.checkpoint.label)
        self.padded_widths = state_width, config["max_action_dim"]

    @property
    def width(self) -> int:
        return int(self.text_config["hidden_size"])

    @property
    def robots(self) -> Sequence[str]:
        return self._robots.names

    @property
    def visual(self) -> str:
        return self._path("merger.ln_q.weight", "visual", "model.visual")

    @property
    def usual_steps(self) -> int:
        return int(self.config["num_denoise_steps"])

    @property
    def tensors(self) -> TensorIndex:
        return TensorIndex(
            self.checkpoint,
            language=self._path("norm.weight", "model.language_model", "model"),
            lm_head=f"{self.root}vlm_backbone.lm_head.weight",
            parts={f"{self.visual}.": "vision", f"{self.visual}.merger.": "connector"},
            unread=[f"{self.root}vlm_backbone.lm_head.*"],
            is_tied=ties_embeddings(self._backbone),
        )

    def processor(self, robot: str | None = None) -> EO1Processor:
        if not self.is_native:
            return EO1Processor(self, self._only_robot)
        return EO1Processor(
            self, self._robots.robot(self._robots.choose(robot or self.options.robot))
        )

    def feed(self, dataset: Dataset) -> RobotFeed:
        options, name = self.options, None
        if not self.is_native:
            robot = self._only_robot
        elif self.robots or options.robot or options.statistics == "checkpoint":
            robot = self._robots.robot(name := self._robots.choose(options.robot, dataset))
        else:
            robot = self._robots.unknown_robot(list(any_cameras(dataset)))
        require_width(dataset, "action", dataset.example().action, None)
        feed = EO1Feed(dataset, robot, partial(EO1Processor, self), options.statistics)
        feed.layout |= {"layout": options.layout, "robot": options.robot}
        feed.choices |= {"robot": name} if name else {}
        return feed

    def loop(self, use: Use, sample: Sample) -> Loop:
        """A video has no noise, and its answer comes from `prefill`."""
        return super().loop(use, sample) if "noise" in sample else Loop(())

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.eo1.network import EO1Network

        return EO1Network(self, use)

    def _path(self, probe: str, *candidates: str) -> str:
        """The candidate path that has the tensor `probe`. transformers renamed these modules, and
        there are checkpoints from before and after that."""
        names = (f"{self.root}vlm_backbone.{candidate}.{probe}" for candidate in candidates)
        return self.checkpoint.first_of(*names).removesuffix(f".{probe}")


class EO1Feed(RobotFeed):
    """A pick of one step asks for actions. One of several is a video, with the task as its text."""

    processor: EO1Processor

    def review(self, picks: Sequence[Pick]) -> None:
        self.check_fit([pick for pick in picks if len(pick.steps) == 1])
        if any(len(pick.steps) > 1 for pick in picks) and self.dataset.example().time is None:
            warn(
                f"{self.dataset.name} records no times, so its videos are given EO-1's default of "
                f"{_DEFAULT_VIDEO_FPS:g} frames a second. dataset.fps=N gives the real rate."
            )

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        return [(camera, step) for camera in self.cameras.values() for step in moment.pick.steps]

    def prepare(self, moment: Moment) -> Sample:
        steps, time = len(moment.pick.steps), moment.signals.time
        if steps == 1:
            flow_time = self._flow_time(moment.random("flow time"))
            return super().prepare(moment) | {"flow_time": np.array(flow_time, np.float32)}
        seconds = 0 if time is None else float(np.diff(time[moment.rows]).mean())
        fps = 1 / seconds if seconds > 0 else _DEFAULT_VIDEO_FPS
        return self.processor.video_sample(moment.task, self.sizes(moment)[::steps], steps, fps)

    def _flow_time(self, random: np.random.Generator) -> float:
        model = self.processor.model
        if model.options.flow_time is not None:
            return model.options.flow_time
        if model.options.layout == "training":
            return 0.001 + 0.999 * float(random.beta(1.5, 1))
        steps = model.num_steps or model.usual_steps
        return 1 - int(random.integers(steps)) / steps
