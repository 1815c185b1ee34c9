"""EO-1: one Qwen2.5-VL decoder that reads images, a state token and noisy action tokens.

Its two kinds of checkpoint, native and LeRobot's, are read into one set of names.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.engine import Loop
from calib.contracts.model import ModelOptions, Moment
from calib.contracts.processor import Size
from calib.contracts.sample import NO_LABEL, Inputs, Sample, Segment
from calib.contracts.sampler import Pick
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.files.arrays import Array
from calib.plugins.models.eo1.robots import Robots
from calib.policy.model import PolicyModel
from calib.policy.needs import any_cameras, require_width
from calib.policy.robot_feed import RobotFeed
from calib.policy.statistics import StatisticsSource
from calib.processing.lerobot import LeRobotFiles
from calib.processing.qwen_images import CHAT_TEMPLATE, ImageSettings
from calib.processing.robot import Robot, RobotProcessor
from calib.processing.text import Vocabulary, read_chat_template, render_chat

if TYPE_CHECKING:
    from calib.nn.network import Network

ADDED_BY_LEROBOT = [
    *(f"<|{kind}_{place}|>" for kind in ("action", "state") for place in ("start", "pad", "end")),
    "<|vla|>",
]
_PLAIN_SYSTEM = "You are a helpful assistant."
_PHYSICAL_SYSTEM = "You are a helpful physical assistant."
_STATE = "<|state_start|><|state_pad|><|state_end|>"
_ACTIONS = "<|action_start|><|action_pad|><|action_end|><|im_end|>\n"
_KINDS = {
    "<|image_pad|>": Segment.IMAGE,
    "<|video_pad|>": Segment.IMAGE,
    "<|state_pad|>": Segment.STATE,
    "<|action_pad|>": Segment.ACTION,
}
_USUAL_WINDOW = 112
Grids = Sequence[Sequence[int]]
_ACTIVATIONS = ("linear", "relu", "gelu", "silu", "tanh")
_OWN_STEPS = ("eo1_conversation_template_processor", "eo1_qwen_processor")
_VIDEO_SETTINGS = "video_preprocessor_config.json"
_DEFAULT_VIDEO_FPS = 2.0


class EO1Processor(RobotProcessor):
    def __init__(self, model: "EO1", robot: Robot) -> None:
        super().__init__(robot, model.chunk, model.padded_widths)
        self.model = model

    def pixels(self, inputs: Inputs) -> Sample:
        """Upstream resizes with Pillow, but for videos and in the native code's inference."""
        model, window = self.model, self.model.vision_config.get("window_size", _USUAL_WINDOW)
        if (grids := inputs.sample.get("video_grid_thw")) is not None:
            return model.videos.patches(inputs.pictures, grids, "bicubic", window)
        with_pillow = model.options.layout == "training" or not model.is_native
        grids = inputs.sample["image_grid_thw"]
        return model.images.patches(
            inputs.pictures, grids, "pillow" if with_pillow else "bicubic", window
        )

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        """At inference the sequence ends with the action tokens: nothing after them is computed."""
        model, training = self.model, self.model.options.layout == "training"
        grids = [model.images.grid(*size) for size in sizes]
        images = [{"type": "image"}] * len(sizes)
        if training and model.has_message_recipe:
            # LeRobot gives a frame without language annotations its task twice, and no system turn.
            chat = self._chat(None, [*images, _text(_STATE + task)], [_text(f"{task}<|vla|>")])
        else:
            system = _PHYSICAL_SYSTEM if training or not model.is_native else None
            chat = self._chat(system, [*images, _text(f"{_STATE}{task}<|vla|>")])
        ids, segments = self._encode(chat + _ACTIONS, images=grids, chunks=1)
        actions = np.flatnonzero(segments == Segment.ACTION)
        end = len(ids) if training else actions[-1] + 1
        sample = model.images.sequence(ids[:end], segments[:end], grids)
        if training and model.is_native:
            is_text_of_answer = (np.arange(len(ids)) >= actions[0] - 1) & (segments == Segment.TEXT)
            sample["labels"] = np.where(is_text_of_answer, ids, NO_LABEL)
        return sample | self.scaled(state)

    def video_sample(self, text: str, sizes: Sequence[Size], frames: int, fps: float) -> Sample:
        videos = self.model.videos
        grids = [videos.grid(*size, frames) for size in sizes]
        chat = self._chat(None, [*[{"type": "video"}] * len(sizes), _text(text)])
        ids, segments = self._encode(chat, videos=grids)
        # Upstream truncates the seconds per patch, which today's transformers does not. The small
        # margin keeps a float32 clock from turning 1 into 0.
        seconds = int(videos.frames_per_patch / fps + 1e-4)
        step = seconds * self.model.vision_config["tokens_per_second"]
        sample = videos.sequence(ids, segments, grids, step)
        sample["video_grid_thw"] = sample.pop("image_grid_thw")
        return sample

    def _chat(self, system: str | None, *contents: list[dict[str, str]]) -> str:
        """With no system text, the checkpoint's template supplies its own."""
        template = self.model.template
        system = system or (None if "system" in template else _PLAIN_SYSTEM)
        turns: list[dict[str, Any]] = (
            [{"role": "system", "content": [_text(system)]}] if system else []
        )
        turns += [{"role": "user", "content": content} for content in contents]
        return render_chat(template, turns, answer=True)

    def _encode(
        self, text: str, images: Grids = (), videos: Grids = (), chunks: int = 0
    ) -> tuple[Array, Array]:
        """The ids, with each placeholder repeated, and their segments."""
        model, vocabulary = self.model, self.model.vocabulary
        counts = (
            [model.images.tokens(grid) for grid in images],
            [model.videos.tokens(grid) for grid in videos],
            [1] * chunks,
            [self.chunk] * chunks,
        )
        ids = vocabulary.encode(text)
        for token, repeats in zip(_KINDS, counts, strict=True):
            ids = vocabulary.repeated(ids, token, repeats)
        found = [ids == vocabulary.id_of(token) for token in _KINDS]
        return ids, np.select(found, list(_KINDS.values()), Segment.TEXT)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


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
    usual_steps: int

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
        self.width, self.robots = self.text_config["hidden_size"], self._robots.names
        self.usual_steps = config["num_denoise_steps"]

    @property
    def visual(self) -> str:
        return self._path("merger.ln_q.weight", "visual", "model.visual")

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
