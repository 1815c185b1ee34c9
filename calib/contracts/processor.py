"""The processor contract: an observation to a network's inputs, and its answer to real units."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, suggest
from calib.base.notices import warn
from calib.contracts.cameras import find_camera, short_name
from calib.contracts.conventions import Convention
from calib.contracts.episodes import Signal
from calib.contracts.observation import (
    Observation,
    checked_frames,
    checked_task,
    checked_values,
    framing_doubt,
)
from calib.contracts.observation import Size as Size
from calib.contracts.sample import Inputs, Sample, in_real_units, sequence_length, stacked_pictures
from calib.files.arrays import Array


class Processor(ABC):
    """Both engines share it, so it needs neither torch nor a dataset. A subclass sets the
    attributes and implements `rows`."""

    answer: ClassVar[Literal["actions", "values", "logits"]] = "actions"
    needs_every_camera: bool = True
    """It is false for a policy whose own code has a rule for an absent camera."""
    camera_advice: str = ""
    """A sentence on how a policy without such a rule can be given fewer cameras."""
    needs_sizes: bool = True
    """Whether `rows` depends on the frames' sizes. If it does not, a feed decodes none for it."""
    takes_history: bool = False
    frame_offsets: Sequence[int] = (0,)
    """The steps whose frames the policy sees, counted from now, if it was trained on fixed ones."""

    cameras: Sequence[str]
    """The cameras' names, in the order in which the network sees them."""
    aliases: Mapping[str, str] = {}
    """Other names for the cameras, such as those of the network's slots."""
    spare_cameras: Sequence[str] = ()
    """The cameras that the files show to be unused in training. They may be left out."""
    absent_cameras: Sequence[str] = ()
    """The cameras that the policy is never given: those that are spare beyond doubt, and those that
    `leave_out` names."""
    frame_sizes: Mapping[str, Size] = {}
    """The size of each camera's frames in training, where the checkpoint states it."""
    centres_frames: bool = False
    """Whether the policy itself pads a frame to a square, with black bars on both sides."""
    state_width: int | None = None
    """It is None for a policy that reads no state."""
    action_width: int = 0
    chunk: int = 0
    noise_shape: tuple[int, ...] | None = None
    statistics: str = "none"
    """How the state and the actions are scaled, in words."""

    @abstractmethod
    def rows(self, task: str, state: Array | None, sizes: Sequence[Size]) -> Sample:
        """The part of a sample that needs neither weights nor pixels: the tokens' ids, positions
        and attention, and the normalised state. A policy that acts adds `action_units`.

        `sizes` has the size of each frame.
        """

    def require_complete(self) -> None:
        """Refuse to act without something that the files lack, such as statistics."""
        return

    def misfit(self, signal: Signal, values: Array) -> str | None:
        """Say how raw [steps, width] values fail to fit their statistics, or None if they fit."""
        return None

    def in_order(self, frames: Mapping[str, Array]) -> list[tuple[str, Array]]:
        """Split each camera's [T, H, W, 3] into single frames, in the network's order."""
        return [(camera, frame) for camera, history in frames.items() for frame in history]

    def picture(self, frame: Array) -> Array:
        """A frame as the policy is shown it: cropped or resized, and still uint8."""
        return frame

    def pixels(self, inputs: Inputs) -> Sample:
        """A sample's pictures as the arrays that the network takes, after any further resizing."""
        return stacked_pictures(inputs)

    @property
    def present_cameras(self) -> list[str]:
        return [camera for camera in self.cameras if camera not in self.absent_cameras]

    def leave_out(self, names: Collection[str] | None) -> None:
        """Also run without the cameras of `model.absent_cameras`. An empty list brings all back."""
        if names is None:
            return
        fault = "model.absent_cameras is not valid: this policy has no camera"
        absent = {self._camera(name, fault) for name in names}
        absent.update(self.absent_cameras if names else ())
        if absent and self.needs_every_camera:
            raise CalibError(
                "This policy has no way to run without a camera that it was trained with: it needs "
                f"{', '.join(self.cameras)}. Leave out model.absent_cameras.{self.camera_advice}"
            )
        if absent == set(self.cameras):
            raise CalibError("model.absent_cameras names every camera. Keep at least one.")
        self.absent_cameras = [camera for camera in self.cameras if camera in absent]

    def frames(self, images: Mapping[str, Array]) -> dict[str, Array]:
        """The [T, H, W, 3] of each camera that the network is to see, in its order."""
        if not isinstance(images, Mapping):
            raise CalibError(f"Give the images by name: images={{{self.cameras[0]!r}: image}}.")
        found: dict[str, Array] = {}
        for name, image in images.items():
            camera = self._camera(str(name), "This policy has no camera")
            if camera in found:
                raise CalibError(f"Two of the images are for the camera {camera}. Give one.")
            if image is not None:
                found[camera] = checked_frames(image, name)
                if len(found[camera]) > 1 and not self.takes_history:
                    raise CalibError(f"This policy sees one frame of {name}. Give only the latest.")
        found = self._without_placeholders(found)
        if surplus := [camera for camera in self.absent_cameras if camera in found]:
            raise CalibError(
                f"There is an image for {surplus[0]}, which this policy runs without. Leave the "
                "image out, or load the policy with absent_cameras=[]."
            )
        if missing := missing_cameras(self, found):
            raise CalibError(
                f"There is no image for the camera {', '.join(missing)}. Give the images by the "
                f"names in policy.cameras: {', '.join(self.present_cameras)}."
                + absence_advice(self, missing)
            )
        return {camera: found[camera] for camera in self.cameras if camera in found}

    def inputs(self, observation: Observation, noise: Array | None = None) -> Inputs:
        """Check an observation and turn it into inputs. Whatever the network would accept and
        answer wrongly is refused."""
        frames = self.frames(observation.images)
        for camera, history in frames.items():
            if doubt := framing_doubt(history, self.frame_sizes.get(camera), self.centres_frames):
                self.warn(f"The image of {camera} {doubt}")
        views = self.in_order(frames)
        state = None
        if self.state_width is not None:
            state = checked_values(observation.state, (self.state_width,), "state")
            if doubt := self.misfit("state", state[None]):
                self.warn(f"The state {doubt}")
        sizes = [(frame.shape[0], frame.shape[1]) for _, frame in views]
        sample = self.rows(checked_task(observation.task), state, sizes)
        if sequence_length(sample) > limits.ROWS:
            raise CalibError(
                f"These images make over {limits.ROWS:,} tokens. Give fewer or smaller."
            )
        if self.noise_shape:
            sample["noise"] = checked_values(noise, self.noise_shape, "noise")
        elif noise is not None:
            raise CalibError("This policy takes no noise. Leave it out.")
        pictures = [self.picture(frame) for _, frame in views]
        return Inputs(sample, pictures, [camera for camera, _ in views], self.pixels)

    def actions(self, normalized: Array, sample: Sample) -> Array:
        """The network's answer for a sample, in the units of the training data."""
        if self.answer != "actions":
            return normalized.astype(np.float32)
        return in_real_units(normalized, sample).astype(np.float32)

    def as_answer(self, actions: Array, state: Array) -> Array:
        """The inverse of `actions`, for a whole chunk and the raw state."""
        raise CalibError(
            f"{type(self).__name__} does not implement as_answer, so its policy cannot go on from "
            "a previous chunk. Leave out the overlap."
        )

    def with_actions(self, sample: Sample, actions: Array) -> Sample:
        """The sample with these actions in it, for a policy whose language model reads actions."""
        return sample

    def action_bounds(self) -> Array | None:
        """[2, width]: the least and the greatest of each action in training, if that is known."""
        return None

    def commands(self, actions: Array, convention: Convention) -> Array:
        """Actions as a robot of this convention takes them. Most policies learnt them that way."""
        return actions

    def warn(self, message: str) -> None:
        """Give each warning only once, since a robot calls many times a second."""
        if message not in self._warned:
            self._warned.add(message)
            warn(message)

    @cached_property
    def _warned(self) -> set[str]:
        return set()

    def _without_placeholders(self, found: Mapping[str, Array]) -> dict[str, Array]:
        """Drop the all-zero images that openpi's users send for a camera that their robot lacks.

        If the policy needs that camera, its training data may have had zeros too, so the image is
        kept with a warning.
        """
        black = [camera for camera, frames in found.items() if not frames.any()]
        unneeded = [*self.absent_cameras, *(self.spare_cameras if len(black) < len(found) else ())]
        if len(black) < len(found) and (needed := [c for c in black if c not in unneeded]):
            self.warn(
                f"The image of {', '.join(needed)} is all zeros, and the policy takes it for a "
                "black scene. Check the camera." + absence_advice(self, needed)
            )
        return {c: frames for c, frames in found.items() if c not in black or c not in unneeded}

    def _camera(self, name: str, fault: str) -> str:
        """The camera that has this name or alias. `fault` begins the refusal of any other."""
        if camera := find_camera(name, self.cameras):
            return camera
        if alias := find_camera(name, list(self.aliases)):
            return self.aliases[alias]
        raise CalibError(f"{fault} '{name}'. {suggest(name, map(short_name, self.cameras))}")


def missing_cameras(processor: Processor, found: Collection[str]) -> list[str]:
    """The cameras that are not `found`, and that the policy may not act without."""
    spare = processor.spare_cameras if found else ()
    return [c for c in processor.present_cameras if c not in found and c not in spare]


def _as_key(cameras: Sequence[str]) -> str:
    return f"model.absent_cameras=[{','.join(cameras)}]"


def absence_advice(
    processor: Processor, missing: Collection[str], setting: Callable[[list[str]], str] = _as_key
) -> str:
    """A sentence on how to run without these cameras, if there is a way, to end a message with."""
    absent = [c for c in processor.cameras if c in missing or c in processor.absent_cameras]
    if processor.needs_every_camera or len(absent) == len(processor.cameras):
        return processor.camera_advice
    names = list(map(short_name, absent))
    return f" If the policy is meant to run without it, say so: '{setting(names)}'."
