"""RynnValue's token sequence, its slot mask and its targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from calib.base.errors import CalibError
from calib.contracts.processor import Processor, Size
from calib.contracts.sample import NO_LABEL, Inputs, Sample, Segment
from calib.files.arrays import Array
from calib.processing.text import render_chat

if TYPE_CHECKING:
    from calib.plugins.models.rynnvalue import RynnValue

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
