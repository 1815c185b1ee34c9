"""EO-1: one Qwen2.5-VL decoder that reads images, a state row and noisy action rows."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Model, ModelOptions, Moment
from calib.contracts.sample import Sample
from calib.contracts.sampler import Pick
from calib.plugins.models.common.needs import require_width
from calib.plugins.models.common.robot import RobotFeed, StatisticsSource
from calib.plugins.models.eo1.files import EO1Files
from calib.plugins.models.eo1.prompts import action_prompt, video_prompt

if TYPE_CHECKING:
    from calib.contracts.language_model import LanguageModel

_DEFAULT_VIDEO_FPS = 2.0


class EO1Options(ModelOptions):
    base: str | None = None
    robot: str | None = None
    layout: Literal["inference", "training"] = "inference"
    flow_time: Annotated[float, Field(ge=0, le=1)] | None = None
    statistics: StatisticsSource = "auto"


class EO1(Model):
    options: EO1Options

    def __init__(self, options: EO1Options) -> None:
        super().__init__(options)
        self.files = EO1Files(options.checkpoint, options.revision, options.base)
        self.checkpoint, self.base = self.files.checkpoint, self.files.base
        self.robot = self.files.robot(options.robot)

    @property
    def width(self) -> int:
        return int(self.files.text_config["hidden_size"])

    def feed(self, dataset: Dataset) -> Feed:
        return EO1Feed(self, dataset)

    def fetch_weights(self) -> None:
        files = self.files
        heads = (f"{files.heads}state_proj", f"{files.heads}action_")
        files.checkpoint.fetch([files.visual, files.table, *heads])

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.plugins.models.eo1.network import EO1Embedder

        return EO1Embedder(self.files, runtime, self.options.layout == "training")

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.plugins.models.eo1.network import EO1Decoder

        return EO1Decoder(self.files, device)


class EO1Feed(RobotFeed):
    """A pick of one step asks for actions. One of several is a video, with the task as its text."""

    def __init__(self, model: EO1, dataset: Dataset) -> None:
        self._files, self._options = model.files, model.options
        super().__init__(
            dataset,
            model.robot,
            model.options.statistics,
            chunk=model.files.chunk,
            max_width=model.files.state_width,
            optional_cameras=False,
        )
        require_width(dataset, "action", dataset.example().action, None)
        self.layout |= {"layout": self._options.layout, "robot": self._options.robot}

    def review(self, picks: Sequence[Pick]) -> None:
        if any(len(pick.steps) > 1 for pick in picks) and self.dataset.example().time is None:
            warn(
                f"{self.dataset.name} records no times, so its videos are given EO-1's default of "
                f"{_DEFAULT_VIDEO_FPS:g} frames a second. dataset.fps=N gives the real rate."
            )

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        return [(camera, step) for camera in self.cameras.values() for step in moment.pick.steps]

    def prepare(self, moment: Moment) -> Sample:
        pick, time = moment.pick, moment.signals.time
        sizes = [self.dataset.frame_size(pick.episode, pick.step, c) for c in self.cameras.values()]
        if len(pick.steps) > 1:
            seconds = 0 if time is None else float(np.diff(time[moment.rows]).mean())
            fps = 1 / seconds if seconds > 0 else _DEFAULT_VIDEO_FPS
            return video_prompt(self._files, moment.task, sizes, len(pick.steps), fps)
        shape = (self.chunk, self._files.action_width)
        return {
            **action_prompt(self._files, moment.task, sizes, self._options.layout == "training"),
            **self.robot.targets(*self.actions(moment)),
            "state": self.robot.state(self.state(moment)),
            "noise": moment.random("noise").standard_normal(shape, np.float32),
            "flow_time": np.array(self._flow_time(moment.random("flow time")), np.float32),
        }

    def _flow_time(self, random: np.random.Generator) -> float:
        if self._options.flow_time is not None:
            return self._options.flow_time
        if self._options.layout == "training":
            return 0.001 + 0.999 * float(random.beta(1.5, 1))
        steps: int = self._files.denoise_steps
        return 1 - int(random.integers(steps)) / steps
