"""The robot that a flow-matching policy was trained for, and the base of those processors."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError
from calib.contracts.episodes import Signal
from calib.contracts.processor import Processor
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.processing.normalization import Normalizer, misfit

SIGNALS: tuple[Signal, ...] = ("state", "action")


@dataclass(frozen=True)
class Robot:
    cameras: Sequence[str]
    keys: Mapping[Signal, Mapping[str, int]]
    """The width of each key of a signal, in the order that they are joined in."""
    normalizers: Mapping[Signal, Normalizer]
    unnormalizer: Normalizer | None = None
    """The normalizer for the actions that come out, if the checkpoint states one of its own."""
    renames: Mapping[str, str] = field(default_factory=dict)
    """The model's key for each renamed key of the training data."""
    relative: Sequence[bool] = ()
    """For each action column, whether it is measured from the state's."""
    image_shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Each camera's image shape, where the checkpoint states it."""
    filmed: Collection[str] = ()
    """The cameras that the checkpoint has statistics of, which are those of its training data."""
    names: Mapping[Signal, Sequence[str]] = field(default_factory=dict)
    """What the checkpoint calls each column of a signal, if it says."""

    def width(self, signal: Signal) -> int:
        return sum(self.keys[signal].values())

    @property
    def camera_names(self) -> dict[str, str]:
        """The name in the training data of each camera that can be fed."""
        renamed = {key: old for old, key in self.renames.items()}
        fed = (key for key in self.cameras if key in renamed or key not in self.renames)
        return {key: renamed.get(key, key) for key in fed}

    @property
    def unfilmed_cameras(self) -> list[str]:
        """The slots that the training data had no camera for, if the statistics tell."""
        names = self.camera_names
        filmed = [key for key, name in names.items() if {key, name} & set(self.filmed)]
        return [key for key, name in names.items() if filmed and key == name and key not in filmed]

    @property
    def spare_cameras(self) -> list[str]:
        """The slots that a fine-tune lists only because its base model had them."""
        names = self.camera_names
        if {*names, *names.values()} & set(self.filmed):
            return self.unfilmed_cameras
        # A renaming fills the slots from the first on, so those after its last are left over.
        renamed = [slot for slot, (key, name) in enumerate(names.items()) if key != name]
        return list(names.values())[renamed[-1] + 1 :] if renamed else []


class RobotProcessor(Processor):
    def __init__(self, robot: Robot, chunk: int, padded_widths: tuple[int, int]) -> None:
        """`padded_widths` are the network's, for the state and the action."""
        self.robot, self.chunk, self.padded_widths = robot, chunk, padded_widths
        for size in padded_widths:
            limits.require_within(size, limits.WIDTH, "The checkpoint's padded width")
        limits.require_within(chunk, limits.CHUNK, "The checkpoint's chunk size")
        names = robot.camera_names
        self.cameras = list(names.values())
        self.aliases = {old: names[key] for old, key in robot.renames.items() if key in names}
        self.aliases |= names
        # The channels come first in a stated shape, or last.
        sides = {key: [n for n in shape if n > 4] for key, shape in robot.image_shapes.items()}
        self.frame_sizes = {
            names[key]: (own[0], own[1]) for key, own in sides.items() if key in names and own[1:]
        }
        if not self.needs_every_camera:
            self.spare_cameras, self.absent_cameras = robot.spare_cameras, robot.unfilmed_cameras
        self.state_width, self.action_width = robot.width("state"), robot.width("action")
        self.noise_shape = (chunk, padded_widths[1])
        self.statistics = ", ".join(
            f"{signal} by {normalizer.mode}{'' if normalizer.is_complete else ' (missing)'}"
            for signal, normalizer in robot.normalizers.items()
        ) + (", relative to the state" if any(robot.relative) else "")

    def require_complete(self) -> None:
        normalizers = self.robot.normalizers["state"], self._output
        for signal, normalizer, most in zip(SIGNALS, normalizers, self.padded_widths, strict=True):
            if not normalizer.is_complete:
                raise CalibError(
                    f"The checkpoint has no {normalizer.mode} statistics for the {signal}, so its "
                    "actions would mean nothing. Use one that was fine-tuned on your robot."
                )
            normalizer.require_sound()
            if (width := self.robot.width(signal)) > most:
                raise CalibError(
                    f"The checkpoint's {signal} has {width} values, and its network has room for "
                    f"{most}. Check that its statistics and its config.json belong together."
                )

    def misfit(self, signal: Signal, values: Array) -> str | None:
        statistics = self.robot.normalizers[signal].statistics
        return misfit(values, statistics, whole_motion=signal == "state")

    def action_bounds(self) -> Array | None:
        stated = self._output.statistics
        for ends in (("min", "max"), ("q01", "q99")):
            if all(np.shape(stated.get(end, ())) == (self.action_width,) for end in ends):
                return np.array([stated[end] for end in ends], np.float32)
        return None

    def scaled(self, state: Array | None) -> Sample:
        """The normalised `state`, and the `action_units` that turn an answer to it into real
        units."""
        assert state is not None
        sample: Sample = {"state": self.normalized_state(state).astype(np.float32)}
        if self._output.is_complete:
            scale, offset = self._output.units(self.action_width)
            sample["action_units"] = np.array([scale, offset + self.origin(state)])
        return sample

    def normalized_state(self, state: Array) -> Array:
        return self.robot.normalizers["state"](state)

    def normalized(self, actions: Array, state: Array) -> Array:
        """Real actions as the network was trained to answer them."""
        return self.robot.normalizers["action"](self.as_learnt(actions, state)).astype(np.float32)

    def as_answer(self, actions: Array, state: Array) -> Array:
        return self._output(self.as_learnt(actions, state))

    def as_learnt(self, actions: Array, state: Array) -> Array:
        """Actions in the form that their statistics describe, such as relative to the state.
        `state` is one for all the actions, or one for each."""
        return np.asarray(actions.astype(np.float32) - self.origin(state))

    def origin(self, state: Array) -> Array:
        """What the actions are measured from: the state, for the joints that are relative."""
        origin = np.zeros((*state.shape[:-1], self.action_width), np.float32)
        columns = np.flatnonzero(self.robot.relative[: min(state.shape[-1], self.action_width)])
        origin[..., columns] = state[..., columns]
        return origin

    def truncated(self, ids: Array, most: int, settings: Mapping[str, Any]) -> Array:
        """Cut a prompt as the tokenizer with these settings does."""
        if len(ids) > most:
            self.warn(
                f"A prompt is longer than this model's {most} tokens, and is truncated as it is "
                "upstream: the policy does not see what was cut. Shorten the instruction."
            )
        return ids[-most:] if settings.get("truncation_side") == "left" else ids[:most]

    @property
    def _output(self) -> Normalizer:
        return self.robot.unnormalizer or self.robot.normalizers["action"]


def padded(values: Array, width: int) -> Array:
    """Append zeros to the last axis, up to this width."""
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])])
