"""RynnValue: Qwen3-VL with heads that tell, for each frame of a history, the time that is left."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from PIL import Image
from pydantic import Field

from calib.base import limits
from calib.base.errors import CalibError
from calib.base.notices import log, warn
from calib.base.options import Options
from calib.contracts.cameras import is_wrist
from calib.contracts.dataset import Dataset
from calib.contracts.model import ModelOptions, Moment
from calib.contracts.processor import Processor, Size
from calib.contracts.sample import NO_LABEL, Inputs, Sample, Segment
from calib.contracts.sampler import Pick
from calib.contracts.tensor_index import TensorIndex, Use, ties_embeddings
from calib.files.arrays import Array
from calib.policy.feed import PolicyFeed
from calib.policy.model import PolicyModel
from calib.policy.needs import any_cameras, require_clock
from calib.processing.qwen_images import CHAT_TEMPLATE, ImageSettings
from calib.processing.text import Vocabulary, read_chat_template, render_chat

if TYPE_CHECKING:
    from calib.nn.network import Network

VALUE, RELATIVE_VALUE, _IMAGE = "<value>", "<relative_value>", "<|image_pad|>"
# The model was trained on these words, joined by nothing.
_QUESTIONS = (
    "Question: For each frame after the first, what is the time delta from the previous frame?"
    "Question: Estimate the minimum remaining time in seconds until the agent completes the task."
)
_ASK_DESCRIPTION = (
    "- Video Description: a brief description of what the agent is doing in the video.\n"
)
_ASK_VERDICTS = (
    "- Match: whether the video matches the stated task (Yes/No).\n"
    "- Success: whether the agent has completed the task (Yes/No)."
)
_ANSWER_OPENING = "Analysis: \n"
_LONGEST_SIDE = 640
_FRANKA = ("libero", "libero_raw", "droid")


@dataclass(frozen=True)
class Verdict:
    match: bool
    success: bool | None = None
    description: str | None = None

    def __str__(self) -> str:
        lines = [f"- Video Description: {self.description}"] if self.description else []
        verdicts = {"Match": self.match, "Success": self.success}
        lines += [f"- {k}: {'Yes' if v else 'No'}" for k, v in verdicts.items() if v is not None]
        return "\n".join(lines)


class RynnValueProcessor(Processor):
    answer = "values"
    takes_history = True
    cameras = ("image",)

    def __init__(self, model: "RynnValue") -> None:
        self._model, settings, options = model, model.settings, model.options
        label = model.checkpoint.label
        style = settings.get("conversation_style", "interleaved_history")
        if style != "interleaved_history":
            raise CalibError(
                f"{label} has conversation_style={style}, which is not supported. "
                "Use a checkpoint with interleaved_history."
            )
        self._repeats = {}
        for token in (VALUE, RELATIVE_VALUE):
            key = f"{token.strip('<>')}_token_repeat"
            self._repeats[token] = settings.get(key, 1)
            if self._repeats[token] != model.config.get(key, 1):
                raise CalibError(
                    f"{key} differs between config.json and processor_config.json in {label}. "
                    "Make them agree."
                )
        robot, camera = options.robot_description, options.camera_description
        sentences = [f"The agent is {robot}."] if robot else []
        sentences += [f"The observation is captured from {camera}."] if camera else []
        self._meta = " ".join(sentences) if settings.get("use_meta") else ""
        self.is_described = bool(sentences) or not settings.get("use_meta")
        # Training always isolates the slots. Older exports do not say so, and newer may not.
        stated = model.config.get("attn_implementation") or "isolated"
        usual = options.layout == "training" or "isolated" in stated
        self.isolates = usual if options.attention == "auto" else options.attention == "isolated"

    def require_complete(self) -> None:
        if not self.is_described:
            raise CalibError(
                "This checkpoint is told what it is looking at. Add model.robot_description="
                "'a Franka single-arm robot', model.camera_description='the main camera', or both."
            )

    def picture(self, frame: Array) -> Array:
        height, width = self._shown_size(*frame.shape[:2])
        return np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))

    def pixels(self, inputs: Inputs) -> Sample:
        grids = inputs.sample["image_grid_thw"]
        return self._model.images.patches(inputs.pictures, grids, "bicubic")

    def rows(
        self, task: str, state: Array | None, sizes: Sequence[Size], answer: Verdict | None = None
    ) -> Sample:
        """With an answer, the training sequence and its labels; else the inference sequence."""
        vocabulary, images = self._model.vocabulary, self._model.images
        grids = [images.grid(*self._shown_size(*size)) for size in sizes]
        chat = self._chat(task, len(sizes), answer)
        ids = vocabulary.encode(chat if answer else chat[: chat.rindex("<|im_end|>")])
        ids = vocabulary.repeated(ids, _IMAGE, [images.tokens(grid) for grid in grids])
        for token, slots in ((VALUE, len(sizes)), (RELATIVE_VALUE, len(sizes) - 1)):
            ids = vocabulary.repeated(ids, token, [self._repeats[token]] * slots)
        in_slot = np.isin(ids, [vocabulary.id_of(token) for token in self._repeats])
        segments = np.select(
            [in_slot, ids == vocabulary.id_of(_IMAGE)], [Segment.VALUE, Segment.IMAGE]
        )
        sample = images.sequence(ids, segments, grids)
        if self.isolates:  # A slot's tokens see each other, and nothing else sees them.
            blocks = np.cumsum(~(in_slot & (ids == np.roll(ids, 1))))
            sample["attention_blocks"] = np.where(in_slot, -blocks, blocks).astype(np.int32)
        if answer:
            answered = len(vocabulary.encode(chat.rpartition(_ANSWER_OPENING)[2]))
            sample["labels"] = np.where(np.arange(len(ids)) >= len(ids) - answered, ids, NO_LABEL)
        return sample

    def _shown_size(self, height: int, width: int) -> Size:
        is_training = self._model.options.layout == "training"
        scale = 1 if is_training else min(1, _LONGEST_SIDE / max(height, width))
        return max(1, round(height * scale)), max(1, round(width * scale))

    def _chat(self, instruction: str, frames: int, answer: Verdict | None) -> str:
        task = f"The agent is performing the following task: {instruction}."
        content = [{"type": "text", "text": self._meta + task + _QUESTIONS}]
        for frame in range(frames):
            slots = RELATIVE_VALUE + VALUE if frame else VALUE
            content += [{"type": "image"}, {"type": "text", "text": slots}]
        asked = _ASK_DESCRIPTION if answer is None or answer.description else ""
        closing = f"Analyze this trajectory. Provide:\n{asked}{_ASK_VERDICTS}{_ANSWER_OPENING}"
        content.append({"type": "text", "text": f"{closing}{answer or ''}"})
        return render_chat(
            self._model.template, [{"role": "user", "content": content}], answer=False
        )


def time_targets(times: Array, goal_time: float, match: bool) -> Sample:
    """In seconds: what is left at each frame, and what has passed since the one shown before."""
    return {
        "value": np.maximum(0, goal_time - times).astype(np.float32),
        "relative_value": np.diff(times).astype(np.float32),
        "value_fusion_mask": np.full(len(times), not match, np.float32),
    }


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
        self.width = self.config["text_config"]["hidden_size"]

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
