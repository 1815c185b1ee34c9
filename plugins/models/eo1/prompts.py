"""EO-1's token sequences, with their positions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from calib.contracts.sample import NO_LABEL, Sample, Segment, token_rows
from calib.files.arrays import Array
from calib.plugins.models.common.text import render_chat
from calib.plugins.models.eo1.files import EO1Files

Size = tuple[int, int]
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


def action_prompt(files: EO1Files, task: str, sizes: Sequence[Size], training: bool) -> Sample:
    """At inference the sequence ends with the action rows: nothing after them is computed."""
    grids = [files.images.grid(*size) for size in sizes]
    content = [*[{"type": "image"}] * len(sizes), _text(f"{_STATE}{task}<|vla|>")]
    system = _PHYSICAL_SYSTEM if training or not files.is_native else None
    ids = _encode(files, _chat(files, system, content) + _ACTIONS, images=grids, chunks=1)
    segments = _segments(files, ids)
    actions = np.flatnonzero(segments == Segment.ACTION)
    end = len(ids) if training else actions[-1] + 1
    sample = token_rows(ids[:end], segments[:end], "causal")
    sample["position_ids"] = files.images.positions(segments[:end], grids)
    sample["image_grid_thw"] = np.array(grids, np.int64)
    if training and files.is_native:
        is_text_of_answer = (np.arange(len(ids)) >= actions[0] - 1) & (segments == Segment.TEXT)
        sample["labels"] = np.where(is_text_of_answer, ids, NO_LABEL)
    return sample


def video_prompt(
    files: EO1Files, text: str, sizes: Sequence[Size], frames: int, fps: float
) -> Sample:
    grids = [files.videos.grid(*size, frames) for size in sizes]
    chat = _chat(files, None, [*[{"type": "video"}] * len(sizes), _text(text)])
    ids = _encode(files, chat, videos=grids)
    segments = _segments(files, ids)
    # Upstream truncates the seconds per patch, which today's transformers does not. The small
    # margin keeps a float32 clock from turning 1 into 0.
    seconds = int(files.videos.frames_per_patch / fps + 1e-4)
    step = seconds * files.vision_config["tokens_per_second"]
    return token_rows(ids, segments, "causal") | {
        "position_ids": files.videos.positions(segments, grids, step),
        "video_grid_thw": np.array(grids, np.int64),
    }


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _chat(files: EO1Files, system: str | None, content: list[dict[str, str]]) -> str:
    """With no system text, the checkpoint's template supplies its own."""
    system = system or (None if "system" in files.template else _PLAIN_SYSTEM)
    turns: list[dict[str, Any]] = [{"role": "system", "content": [_text(system)]}] if system else []
    return render_chat(files.template, [*turns, {"role": "user", "content": content}], answer=True)


def _encode(
    files: EO1Files,
    text: str,
    images: Sequence[Sequence[int]] = (),
    videos: Sequence[Sequence[int]] = (),
    chunks: int = 0,
) -> Array:
    counts = (
        [files.images.rows(grid) for grid in images],
        [files.videos.rows(grid) for grid in videos],
        [1] * chunks,
        [files.chunk] * chunks,
    )
    ids = files.vocabulary.encode(text)
    for token, repeats in zip(_KINDS, counts, strict=True):
        ids = files.vocabulary.repeated(ids, token, repeats)
    return ids


def _segments(files: EO1Files, ids: Array) -> Array:
    found = [ids == files.vocabulary.id_of(token) for token in _KINDS]
    return np.select(found, list(_KINDS.values()), Segment.TEXT)
