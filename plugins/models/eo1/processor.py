"""EO-1's token sequences, with their positions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from calib.contracts.processor import Size
from calib.contracts.sample import NO_LABEL, Inputs, Sample, Segment
from calib.files.arrays import Array
from calib.processing.robot import Robot, RobotProcessor
from calib.processing.text import render_chat

if TYPE_CHECKING:
    from calib.plugins.models.eo1 import EO1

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
