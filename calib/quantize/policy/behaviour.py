"""How a quantized policy's answers differ from the original's: on the whole, and at their worst."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from calib.contracts.observation import Observation
from calib.files.arrays import Array
from calib.quantize.inputs import Frames
from calib.quantize.measures import MeanErrors, action_columns, relative_error

_WORST_SHOWN = 6
_MOVE = 1 / 32  # of a picture's side
_GAINS = (0.8, 1.2)


def moved_and_relit(observation: Observation, number: int) -> Observation:
    """The scene as it would look after the cameras were nudged and the light was changed.

    A policy that was fitted to the set's own pictures does well on the holdout, and badly on this.
    """
    random, images = np.random.default_rng(number), {}
    for camera, image in observation.images.items():
        for axis in (-3, -2):
            side = image.shape[axis]
            move = random.choice([-1, 1]) * max(1, round(_MOVE * side))
            image = image.take(np.arange(side) + move, axis, mode="clip")
        images[camera] = (image * random.choice(_GAINS)).round().clip(0, 255).astype(np.uint8)
    return replace(observation, images=images)


def differences(rough: Sequence[Array], exact: Sequence[Array], frames: Frames) -> dict[str, Any]:
    answer, means, by_task = frames.processors[0].answer, MeanErrors(), defaultdict(list)
    for index, record in enumerate(frames.records):
        means.add(answer, rough[index], exact[index])
        by_task[record["task"]].append(index)
    # A frame's error is relative to a typical answer's size, or resting frames would look worst.
    typical = np.sqrt(np.mean([np.square(one, dtype=np.float64).sum() for one in exact])) or 1
    errors = [float(np.linalg.norm(a - b) / typical) for a, b in zip(rough, exact, strict=True)]
    return {
        **(_of_actions(np.array(rough), np.array(exact), frames) if answer == "actions" else {}),
        "answer": answer,
        "relative_action_error": relative_error(rough, exact),
        **means.figures(),
        "error_by_task": {
            task: relative_error([rough[n] for n in own], [exact[n] for n in own])
            for task, own in sorted(by_task.items())
        },
        "worst_frames": [
            _place(frames, n) | {"error": errors[n]}
            for n in np.argsort(errors)[::-1][:_WORST_SHOWN].tolist()
        ],
    }


def _place(frames: Frames, n: int) -> dict[str, Any]:
    place = {key: frames.records[n][key] for key in ("dataset", "episode", "step", "task")}
    return place | {"index": frames.indices[n]}


def _of_actions(rough: Array, exact: Array, frames: Frames) -> dict[str, Any]:
    """Both are [frames, chunk, width]. The gripper is judged on its own scale, which may be far
    smaller or larger than the arm's."""
    names, grippers = action_columns(frames.samples, width := exact.shape[-1])
    motion = [n for n in range(width) if n not in grippers]
    by_kind = {
        kind: relative_error([rough[..., columns]], [exact[..., columns]])
        for kind, columns in {"motion": motion, "gripper": grippers}.items()
        if grippers and columns
    }
    frame, position, error = worst_action(rough, exact)
    return {
        "action_names": names,
        "error_by_kind": by_kind,
        "worst_action": _place(frames, frame) | {"position": position, "error": error},
        "jerk_ratio": jerk_ratio(rough[..., motion], exact[..., motion]),
    }


def worst_action(rough: Array, exact: Array) -> tuple[int, int, float]:
    """Its frame, its position in the chunk, and its error as a share of a typical action."""
    typical = np.sqrt(np.square(exact, dtype=np.float64).sum(-1).mean()) or 1
    errors = np.linalg.norm(rough - exact, axis=-1) / typical
    frame, position = np.unravel_index(errors.argmax(), errors.shape)
    return int(frame), int(position), float(errors.max())


def jerk_ratio(rough: Array, exact: Array) -> float | None:
    """The size of the third differences within the chunks, as a multiple of the original's. A chunk
    of fewer than four actions has none."""
    after, before = (np.linalg.norm(np.diff(chunks, 3, axis=1)) for chunks in (rough, exact))
    return float(after / before) if before else None
