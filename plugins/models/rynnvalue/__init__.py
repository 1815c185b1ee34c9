"""RynnValue: Qwen3-VL with heads that tell, for each frame of a history, the time that is left."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from pydantic import Field

from calib.base import limits
from calib.base.notices import log, warn
from calib.base.options import Options
from calib.contracts.cameras import is_wrist
from calib.contracts.dataset import Dataset
from calib.contracts.model import ModelOptions, Moment
from calib.contracts.sample import Sample, Segment
from calib.contracts.sampler import Pick
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.plugins.models.rynnvalue.processor import RynnValueProcessor, Verdict, time_targets
from calib.policy.feed import PolicyFeed
from calib.policy.model import PolicyModel
from calib.policy.needs import any_cameras, require_clock
from calib.processing.qwen_images import CHAT_TEMPLATE, ImageSettings
from calib.processing.text import Vocabulary, read_chat_template

if TYPE_CHECKING:
    from calib.nn.network import Network

_FRANKA = ("libero", "libero_raw", "droid")


class RynnValueOptions(ModelOptions):
    layout: Literal["inference", "training"] = "inference"
    attention: Literal["auto", "isolated", "causal"] = "auto"
    history: Annotated[int, Field(ge=1, le=limits.CHUNK)] = 8
    robot_description: str | None = None
    camera_description: str | None = None
    mismatch_rate: Annotated[float, Field(ge=0, le=1)] = 0.1


class RynnValue(PolicyModel):
    types = ("rynn_value_lang",)
    options: RynnValueOptions

    def __init__(self, options: RynnValueOptions) -> None:
        super().__init__(options)
        self.checkpoint = options.open_checkpoint(options.checkpoint)
        self.config = self.checkpoint.config("rynnvalue", *self.types)
        self.settings = self.checkpoint.json("processor_config.json")
        self.vocabulary = Vocabulary(self.checkpoint)
        self.images = ImageSettings.read(self.checkpoint.json("preprocessor_config.json"))
        self.template = read_chat_template(self.checkpoint, CHAT_TEMPLATE)

    @classmethod
    def for_datasets(cls, options: Options, datasets: Sequence[Dataset]) -> Self:
        """Where the robot is known, it is described in the words of upstream's evaluation."""
        assert isinstance(options, RynnValueOptions)
        model = cls(options)
        is_known = all(d.convention and d.convention.name in _FRANKA for d in datasets)
        if is_known and not model.processor().is_described:
            on_wrist = all(is_wrist(next(iter(any_cameras(d)))) for d in datasets)
            described = {
                "robot_description": "a Franka single-arm robot",
                "camera_description": f"the {'wrist-mounted' if on_wrist else 'main'} camera",
            }
            log.info("RynnValue is told that it sees %s from %s.", *described.values())
            model.options = model.options.model_copy(update=described)
        return model

    @property
    def width(self) -> int:
        return int(self.config["text_config"]["hidden_size"])

    @property
    def tensors(self) -> TensorIndex:
        mergers = ("model.visual.merger.", "model.visual.deepstack_merger_list.")
        return TensorIndex(
            self.checkpoint,
            language="model.language_model",
            lm_head="lm_head.weight",
            parts={"model.visual.": "vision", **dict.fromkeys(mergers, "connector")},
            unread=["lm_head.*", "relative_value_head.*"],
            is_tied=ties_embeddings(self.config),
        )

    def processor(self, robot: str | None = None) -> RynnValueProcessor:
        return RynnValueProcessor(self)

    def feed(self, dataset: Dataset) -> PolicyFeed:
        return RynnValueFeed(dataset, self.processor(), self.options)

    def embedded_bytes(self, sample: Sample, itemsize: int) -> int:
        levels = len(self.config["vision_config"]["deepstack_visual_indexes"])
        deepstack = levels * int(np.count_nonzero(sample["segments"] == Segment.IMAGE))
        return super().embedded_bytes(sample, itemsize) + deepstack * self.width * itemsize

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.rynnvalue.network import RynnValueNetwork

        return RynnValueNetwork(self, use)


class RynnValueFeed(PolicyFeed):
    processor: RynnValueProcessor

    def __init__(
        self, dataset: Dataset, processor: RynnValueProcessor, options: RynnValueOptions
    ) -> None:
        super().__init__(dataset, any_cameras(dataset, most=1))
        processor.require_complete()
        self.processor, self._options = processor, options
        (self._camera,) = self.cameras.values()
        processor.aliases = {self._camera: processor.cameras[0]}
        self._is_training = options.layout == "training"
        self._tasks = sorted({episode.task for episode in dataset.episodes} - {""})
        self.layout = {"layout": options.layout, "history": options.history}
        self.layout |= {} if processor.isolates else {"attention": "causal"}
        if self._is_training:
            require_clock(dataset, "the training targets are measured in")
        if self._is_training and options.mismatch_rate and len(self._tasks) < 2:
            warn(f"{dataset.name} has only one task, so no sample gets a mismatched instruction.")

    def review(self, picks: Sequence[Pick]) -> None:
        """A pick of several steps is used as it is."""

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        return [(self._camera, int(step)) for step in moment.signals.step[self._rows(moment)]]

    def prepare(self, moment: Moment) -> Sample:
        rows, pick, time = self._rows(moment), moment.pick, moment.signals.time
        sizes = [self.dataset.frame_size(pick.episode, pick.step, self._camera)] * len(rows)
        shown = {"frame_steps": moment.signals.step[rows].astype(np.int64)}
        if not self._is_training or time is None:
            return self.processor.rows(moment.task, None, sizes) | shown
        other = self._other_task(moment)
        # A demonstration is taken to complete its task at its last step.
        answer = Verdict(match=other is None, success=other is None and rows[-1] == len(time) - 1)
        prompt = self.processor.rows(other or moment.task, None, sizes, answer)
        return prompt | shown | time_targets(time[rows], float(time[-1]), answer.match)

    def _rows(self, moment: Moment) -> list[int]:
        """Upstream's spacing, which truncates, and repeats frames early in an episode."""
        if len(moment.pick.steps) > 1 or self._options.history == 1:
            return moment.rows
        return [int(row) for row in np.linspace(0, moment.row, self._options.history)]

    def _other_task(self, moment: Moment) -> str | None:
        random, own = moment.random("mismatch"), set(moment.signals.task)
        if random.random() >= self._options.mismatch_rate:
            return None
        others = [task for task in self._tasks if task not in own]
        return others[random.integers(len(others))] if others else None
