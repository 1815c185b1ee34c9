"""GR00T's prompt and state, and the way from its answer to a robot's absolute actions."""

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from calib.base.errors import CalibError
from calib.contracts.conventions import Convention
from calib.contracts.processor import Size
from calib.contracts.sample import Inputs, Sample, Segment
from calib.files.arrays import Array
from calib.plugins.models.groot.embodiments import Embodiment
from calib.processing.robot import RobotProcessor
from calib.processing.rotations import pose_from_frame, pose_in_frame
from calib.processing.text import render_chat

if TYPE_CHECKING:
    from calib.plugins.models.groot import Groot

IMAGE = "<|image_pad|>"


class GrootProcessor(RobotProcessor):
    def __init__(self, embodiment: Embodiment, model: "Groot") -> None:
        self.embodiment, self._model, sizes = embodiment, model, model.sizes
        self.needs_every_camera = model.is_native
        self.takes_history = len(embodiment.frame_offsets) > 1
        self.frame_offsets = embodiment.frame_offsets
        self.centres_frames = model.embodiments.framing.pads
        widths = sizes.max_state_dim, sizes.max_action_dim
        super().__init__(embodiment.robot, len(embodiment.action_offsets), widths)
        self.noise_shape = (sizes.action_horizon, sizes.max_action_dim)
        self.statistics = f"those of {embodiment.tag}: {self.statistics}"
        wrist = next((name for name in self.cameras if name.split(".")[-1] == "wrist_image"), None)
        self.aliases = {**({"image2": wrist} if wrist else {}), **self.aliases}

    def require_complete(self) -> None:
        super().require_complete()
        width = len(self.embodiment.state(np.zeros(self.robot.width("state"))))
        if width > self.padded_widths[0]:
            raise CalibError(
                f"The state's sines and cosines make {width} values, and the network has room for "
                f"{self.padded_widths[0]}. Check that the checkpoint's files belong together."
            )
        self._model.backbone.vocabulary.id_of(IMAGE)

    def in_order(self, frames: Mapping[str, Array]) -> list[tuple[str, Array]]:
        """The frames are ordered by time first, and then by camera."""
        offsets = self.embodiment.frame_offsets
        steps = ", ".join(map(str, offsets))
        for camera, given in frames.items():
            # LeRobot's history repeats the present frame, so there one frame is all of it.
            if len(given) != len(offsets) and not len(given) == len(set(offsets)) == 1:
                raise CalibError(
                    f"This policy sees {len(offsets)} frames of {camera}, not {len(given)}. Give "
                    f"those of the steps {steps} from now, as [T, H, W, 3]. At an episode's start, "
                    "repeat its first frame."
                )
        times = range(len(offsets))
        return [(camera, own[time % len(own)]) for time in times for camera, own in frames.items()]

    def picture(self, frame: Array) -> Array:
        return self._model.embodiments.framing.apply(frame)

    def pixels(self, inputs: Inputs) -> Sample:
        grids = inputs.sample["image_grid_thw"]
        return self._model.backbone.images.patches(inputs.pictures, grids, "bicubic")

    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        embodiments, backbone = self._model.embodiments, self._model.backbone
        images, vocabulary = backbone.images, backbone.vocabulary
        grids = [images.grid(*embodiments.framing.sizes(size)[-1]) for size in sizes]
        task = re.sub(r"[^\w\s]", "", task.lower()) if embodiments.simplifies_task else task
        content = [*[{"type": "image"}] * len(sizes), {"type": "text", "text": task}]
        chat = render_chat(backbone.template, [{"role": "user", "content": content}], answer=False)
        ids = vocabulary.repeated(vocabulary.encode(chat), IMAGE, list(map(images.tokens, grids)))
        segments = np.where(ids == vocabulary.id_of(IMAGE), Segment.IMAGE, Segment.TEXT)
        return images.sequence(ids, segments, grids) | self.scaled(state)

    def scaled(self, state: Array | None) -> Sample:
        assert state is not None
        sample = super().scaled(state)
        sample["state"] *= not self.embodiment.hides_state
        shape = (2, self.chunk, self.action_width)
        sample["action_units"] = np.broadcast_to(sample["action_units"], shape).copy()
        return sample | {"raw_state": state.astype(np.float32)}

    def action_bounds(self) -> Array | None:
        bounds, gripper = super().action_bounds(), self.embodiment.signed_gripper
        if bounds is not None and gripper is not None:
            bounds[:, gripper] = -1, 1
        return bounds

    def origin(self, state: Array) -> Array:
        origin = np.zeros((*state.shape[:-1], self.action_width), np.float32)
        for group, columns in self.embodiment.action:
            if group.origin and not group.is_pose:
                origin[..., columns] = state[..., group.origin]
        return origin

    def as_learnt(self, actions: Array, state: Array) -> Array:
        learnt = super().as_learnt(actions, state)
        for group, columns in self.embodiment.action:
            if group.is_pose:
                learnt[:, columns] = pose_in_frame(actions[:, columns], state[..., group.origin])
        if (gripper := self.embodiment.signed_gripper) is not None:
            learnt[:, gripper] = openness(learnt[:, gripper])
        return learnt

    def actions(self, normalized: Array, sample: Sample) -> Array:
        groups, clipped = self.embodiment.action, np.array(normalized[: self.chunk])
        for group, columns in groups:
            if group.clips_out:
                clipped[:, columns] = clipped[:, columns].clip(-1, 1)
        actions = super().actions(clipped, sample)
        for group, columns in groups:
            if group.is_pose:
                frame = sample["raw_state"][group.origin]
                actions[:, columns] = pose_from_frame(actions[:, columns], frame)
        if (gripper := self.embodiment.signed_gripper) is not None:
            actions[:, gripper] = signed(actions[:, gripper])
        return actions

    def commands(self, actions: Array, convention: Convention) -> Array:
        commands, column = np.array(actions), self.unsigned_gripper(convention)
        if column is not None and column != self.embodiment.signed_gripper:
            commands[:, column] = signed(actions[:, column])
        return commands

    def unsigned_gripper(self, convention: Convention | None) -> int | None:
        """The column, if any, that was learnt as 1 or 0 and that this robot takes as -1 or 1."""
        gripper = convention.gripper if convention else None
        if not (convention and gripper and gripper.open < 0):
            return None
        column, least = gripper.columns[0], self.embodiment.action.statistics["min"]
        return column if convention.action_width == len(least) and least[column] > -0.5 else None


def signed(openness: Array) -> Array:
    return np.asarray(-np.sign(2 * openness - 1))


def openness(signed: Array) -> Array:
    return np.asarray((1 - signed) / 2)
