"""Answers LeRobot's batches with a policy. The plugin in packages/lerobot only wraps this."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.contracts.guidance import Overlap
from calib.contracts.observation import Observation
from calib.contracts.processor import absence_advice, missing_cameras
from calib.files.arrays import Array
from calib.policy.policy import Policy
from calib.processing.robot import RobotProcessor

STATE, TASK = "observation.state", "task"


class LeRobotAdapter:
    """LeRobot's processors only rename and batch. So the state comes in raw, and the actions, also
    those left over from a previous chunk, are in real units."""

    def __init__(self, policy: Policy) -> None:
        assert isinstance(policy.processor, RobotProcessor)
        self.policy, self._cameras = policy, policy.processor.robot.camera_names

    def camera_keys(self, given: Collection[str]) -> dict[str, str]:
        """The key that feeds each camera. Other keys are passed over, as LeRobot's policies do.

        LeRobot has done its renaming by now, so a key that names one of the checkpoint's slots is
        that slot. A slot that is left empty takes the key that it had in the training data.
        """
        processor, slots = self.policy.processor, self._cameras
        found = {name: name for name in slots.values() if name in given and name not in slots}
        found |= {name: slot for slot, name in slots.items() if slot in given}
        if missing := missing_cameras(processor, found):
            empty = ", ".join(slot for slot, name in slots.items() if name in missing)
            images = shortlist(sorted(key for key in given if "image" in key)) or "other values"
            raise CalibError(
                f"LeRobot gives no image for {empty}, only {images}. Name the robot's camera with "
                f"--rename_map.{absence_advice(processor, missing, _as_flag)}"
            )
        return found

    def observations(self, batch: Mapping[str, Any]) -> list[Observation]:
        """`batch` has images of [batch, 3, H, W] from 0 to 1, and a task for all or for each."""
        images = {name: _frames(batch[key], key) for name, key in self.camera_keys(batch).items()}
        count, tasks = len(next(iter(images.values()))), batch.get(TASK)
        tasks = tasks if isinstance(tasks, list | tuple) else [tasks]
        tasks = list(tasks) * count if len(tasks) == 1 else tasks
        if not all(isinstance(task, str) and task.strip() for task in tasks):
            raise CalibError("The policy has no instruction. Give the one it learnt as --task.")
        return [
            Observation({name: own[n] for name, own in images.items()}, state, task)
            for n, state, task in zip(
                range(count), batch.get(STATE, [None] * count), tasks, strict=True
            )
        ]

    def chunks(
        self,
        batch: Mapping[str, Any],
        noise: Array | None,
        left_over: Array | None = None,
        **guidance: Any,
    ) -> Array:
        """float32 [batch, chunk, action width].

        `left_over` holds the previous chunk's unplayed actions, for all or for each of the batch,
        and `guidance` the other fields of an `Overlap`.
        """
        seen = self.observations(batch)
        noises: Sequence[Any] = [None] * len(seen) if noise is None else list(noise)
        overlaps: Sequence[Overlap | None] = [None] * len(seen)
        if left_over is not None:
            each = np.broadcast_to(left_over, (len(seen), *left_over.shape[-2:]))
            overlaps = [Overlap(actions, **guidance) for actions in each]
        return np.stack(
            [
                self.policy.act(one.images, one.state, one.task, own_noise, overlap)
                for one, own_noise, overlap in zip(seen, noises, overlaps, strict=True)
            ]
        )


def _as_flag(cameras: list[str]) -> str:
    return f"--policy.absent_cameras={json.dumps(cameras)}"


def _frames(images: Array, key: str) -> Array:
    """uint8 [batch, H, W, 3]. LeRobot divided the camera's bytes by 255, and this restores them."""
    if images.ndim != 4 or images.shape[1] != 3:
        raise CalibError(
            f"{key} has shape {list(images.shape)}. Give RGB as [batch, 3, height, width]."
        )
    if images.dtype != np.uint8:
        if not (images.min() >= 0 and images.max() <= 1):  # That refuses NaN too.
            raise CalibError(f"{key} is not between 0 and 1. Divide the camera's bytes by 255.")
        images = (images * 255 + 0.5).astype(np.uint8)
    return np.ascontiguousarray(images.transpose(0, 2, 3, 1))
