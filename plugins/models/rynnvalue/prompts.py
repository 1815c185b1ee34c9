"""RynnValue's token sequence, its slot mask and its targets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.sample import NO_LABEL, Sample, Segment, token_rows
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.qwen_grid import CHAT_TEMPLATE, ImageSettings
from calib.plugins.models.common.text import Vocabulary, read_chat_template, render_chat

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


@dataclass(frozen=True)
class Answer:
    match: bool
    success: bool | None = None
    description: str | None = None

    def __str__(self) -> str:
        lines = [f"- Video Description: {self.description}"] if self.description else []
        verdicts = {"Match": self.match, "Success": self.success}
        lines += [f"- {k}: {'Yes' if v else 'No'}" for k, v in verdicts.items() if v is not None]
        return "\n".join(lines)


class Prompter:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Mapping[str, Any],
        robot: str | None,
        camera: str | None,
    ) -> None:
        processor = checkpoint.json("processor_config.json")
        if (
            style := processor.get("conversation_style", "interleaved_history")
        ) != "interleaved_history":
            raise CalibError(
                f"{checkpoint.label} has conversation_style={style}, which is not supported. "
                "Use a checkpoint with interleaved_history."
            )
        self._repeats = {}
        for token in (VALUE, RELATIVE_VALUE):
            key = f"{token.strip('<>')}_token_repeat"
            self._repeats[token] = processor.get(key, 1)
            if self._repeats[token] != config.get(key, 1):
                raise CalibError(
                    f"{key} differs between config.json and processor_config.json in "
                    f"{checkpoint.label}. Make them agree."
                )
        sentences = [f"The agent is {robot}."] if robot else []
        sentences += [f"The observation is captured from {camera}."] if camera else []
        if processor.get("use_meta") and not sentences:
            raise CalibError(
                "This checkpoint is told what it is looking at. Add model.robot_description="
                "'a Franka single-arm robot', model.camera_description='the main camera', or both."
            )
        self._meta = " ".join(sentences) if processor.get("use_meta") else ""
        self.vocabulary = Vocabulary(checkpoint)
        self.images = ImageSettings.read(checkpoint.json("preprocessor_config.json"))
        self._template = read_chat_template(checkpoint, CHAT_TEMPLATE)

    def prompt(
        self, instruction: str, sizes: Sequence[tuple[int, int]], answer: Answer | None = None
    ) -> Sample:
        """With an answer, the training sequence and its labels; else the inference sequence."""
        vocabulary, grids = self.vocabulary, [self.images.grid(*size) for size in sizes]
        chat = self._chat(instruction, len(sizes), answer)
        ids = vocabulary.encode(chat if answer else chat[: chat.rindex("<|im_end|>")])
        ids = vocabulary.repeated(ids, _IMAGE, [self.images.rows(grid) for grid in grids])
        for token, slots in ((VALUE, len(sizes)), (RELATIVE_VALUE, len(sizes) - 1)):
            ids = vocabulary.repeated(ids, token, [self._repeats[token]] * slots)
        in_slot = np.isin(ids, [vocabulary.id_of(token) for token in self._repeats])
        segments = np.select(
            [in_slot, ids == vocabulary.id_of(_IMAGE)], [Segment.VALUE, Segment.IMAGE]
        )
        # A slot's rows see each other, and nothing else sees them.
        blocks = np.cumsum(~(in_slot & (ids == np.roll(ids, 1))))
        sample = token_rows(ids, segments, "causal") | {
            "attention_blocks": np.where(in_slot, -blocks, blocks).astype(np.int32),
            "position_ids": self.images.positions(segments, grids),
            "image_grid_thw": np.array(grids, np.int64),
        }
        if answer:
            answered = len(vocabulary.encode(chat.rpartition(_ANSWER_OPENING)[2]))
            sample["labels"] = np.where(np.arange(len(ids)) >= len(ids) - answered, ids, NO_LABEL)
        return sample

    def _chat(self, instruction: str, frames: int, answer: Answer | None) -> str:
        task = f"The agent is performing the following task: {instruction}."
        content = [{"type": "text", "text": self._meta + task + _QUESTIONS}]
        for frame in range(frames):
            slots = RELATIVE_VALUE + VALUE if frame else VALUE
            content += [{"type": "image"}, {"type": "text", "text": slots}]
        asked = _ASK_DESCRIPTION if answer is None or answer.description else ""
        closing = f"Analyze this trajectory. Provide:\n{asked}{_ASK_VERDICTS}{_ANSWER_OPENING}"
        content.append({"type": "text", "text": f"{closing}{answer or ''}"})
        return render_chat(self._template, [{"role": "user", "content": content}], answer=False)


def time_targets(times: Array, goal_time: float, match: bool) -> Sample:
    """In seconds: what is left at each frame, and what has passed since the one shown before."""
    return {
        "value": np.maximum(0, goal_time - times).astype(np.float32),
        "relative_value": np.diff(times).astype(np.float32),
        "value_fusion_mask": np.full(len(times), not match, np.float32),
    }
