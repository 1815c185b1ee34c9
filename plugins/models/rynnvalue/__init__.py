"""RynnValue: Qwen3-VL with heads that tell, for each frame of a history, the time that is left."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from PIL import Image
from pydantic import Field, PositiveInt

from calib.base.notices import warn
from calib.base.runtime import Runtime
from calib.contracts.dataset import Dataset
from calib.contracts.model import Embedder, Feed, Model, ModelOptions, Moment
from calib.contracts.sample import Sample, Segment
from calib.contracts.sampler import Pick
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.needs import any_cameras, require_clock
from calib.plugins.models.rynnvalue.prompts import Answer, Prompter, time_targets

if TYPE_CHECKING:
    from calib.contracts.language_model import LanguageModel

_LONGEST_SIDE = 640


class RynnValueOptions(ModelOptions):
    layout: Literal["inference", "training"] = "inference"
    history: PositiveInt = 8
    robot_description: str | None = None
    camera_description: str | None = None
    mismatch_rate: Annotated[float, Field(ge=0, le=1)] = 0.1


class RynnValue(Model):
    options: RynnValueOptions
    checkpoint: Checkpoint

    def __init__(self, options: RynnValueOptions) -> None:
        super().__init__(options)
        self.checkpoint = Checkpoint(options.checkpoint, options.revision)
        self.config = self.checkpoint.config("rynnvalue", "rynn_value_lang")
        self.prompter = Prompter(
            self.checkpoint, self.config, options.robot_description, options.camera_description
        )

    @property
    def width(self) -> int:
        return int(self.config["text_config"]["hidden_size"])

    def feed(self, dataset: Dataset) -> Feed:
        return RynnValueFeed(dataset, self.prompter, self.options)

    def embedded_bytes(self, sample: Sample, itemsize: int) -> int:
        levels = len(self.config["vision_config"]["deepstack_visual_indexes"])
        deepstack = levels * int(np.count_nonzero(sample["segments"] == Segment.IMAGE))
        return super().embedded_bytes(sample, itemsize) + deepstack * self.width * itemsize

    def fetch_weights(self) -> None:
        self.checkpoint.fetch(["model.visual.", "model.language_model.embed_tokens."])

    def embedder(self, runtime: Runtime) -> Embedder:
        from calib.plugins.models.rynnvalue.network import RynnValueEmbedder

        return RynnValueEmbedder(self, runtime)

    def language_model(self, device: str = "cpu") -> "LanguageModel":
        from calib.plugins.models.rynnvalue.network import RynnValueDecoder

        return RynnValueDecoder(self, device)


class RynnValueFeed(Feed):
    def __init__(self, dataset: Dataset, prompter: Prompter, options: RynnValueOptions) -> None:
        super().__init__(dataset, any_cameras(dataset, most=1))
        self._prompter, self._options = prompter, options
        (self._camera,) = self.cameras.values()
        self._is_training = options.layout == "training"
        self._tasks = sorted({episode.task for episode in dataset.episodes} - {""})
        self.layout = {"layout": options.layout, "history": options.history}
        if self._is_training:
            require_clock(dataset, "the training targets are measured in")
        if self._is_training and options.mismatch_rate and len(self._tasks) < 2:
            warn(f"{dataset.name} has only one task, so no sample gets a mismatched instruction.")

    def review(self, picks: Sequence[Pick]) -> None:
        """A pick of several steps is used as it is."""

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        return [(self._camera, int(step)) for step in moment.signals.step[self._rows(moment)]]

    def picture(self, frame: Array) -> Array:
        height, width = self._shown_size(*frame.shape[:2])
        return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))

    def prepare(self, moment: Moment) -> Sample:
        rows, pick, time = self._rows(moment), moment.pick, moment.signals.time
        size = self._shown_size(*self.dataset.frame_size(pick.episode, pick.step, self._camera))
        sizes, shown = (
            [size] * len(rows),
            {"frame_steps": moment.signals.step[rows].astype(np.int64)},
        )
        if not self._is_training or time is None:
            return self._prompter.prompt(moment.task, sizes) | shown
        other = self._other_task(moment)
        # A demonstration is taken to complete its task at its last step.
        answer = Answer(match=other is None, success=other is None and rows[-1] == len(time) - 1)
        prompt = self._prompter.prompt(other or moment.task, sizes, answer)
        return prompt | shown | time_targets(time[rows], float(time[-1]), answer.match)

    def _rows(self, moment: Moment) -> list[int]:
        if len(moment.pick.steps) > 1 or self._options.history == 1:
            return moment.rows
        return [int(row) for row in np.linspace(0, moment.row, self._options.history)]

    def _shown_size(self, height: int, width: int) -> tuple[int, int]:
        scale = 1 if self._is_training else min(1, _LONGEST_SIDE / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _other_task(self, moment: Moment) -> str | None:
        random, own = moment.random("mismatch"), set(moment.signals.task)
        if random.random() >= self._options.mismatch_rate:
            return None
        others = [task for task in self._tasks if task not in own]
        return others[random.integers(len(others))] if others else None
