"""Reads `features.json`, and finds which keys hold the instruction, state, action and cameras."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import read_json
from calib.plugins.datasets.columns import first_present
from calib.plugins.datasets.images import is_camera_view

M = TypeVar("M", bound=Message)
# Where Open-X datasets keep their instruction, state and action. The first match wins.
_INSTRUCTIONS = (
    "language_instruction",
    "observation/natural_language_instruction",
    "natural_language_instruction",
    "observation/language_instruction",
    "observation/instruction",
    "instruction",
)
_STATES = (
    "state",
    "base_pose_tool_reached gripper_closed",
    "clip_function_input/base_pose_tool_reached gripper_closed",
    "cartesian_position gripper_position",
    "robot_obs",
    "robot_state",
    "proprio",
    "end_effector_cartesian_pos",
    "present/xyz present/axis_angle present/sensed_close",
    "eef_pose state_gripper_pose",
    "joint_states gripper_states",
    "joint_states",
    "effector_translation",
)
_ACTIONS = (
    "action_dict/cartesian_velocity action_dict/gripper_position",
    "action",
    "actions",
    "action/rel_actions_world",
    "action/future/xyz_residual action/future/axis_angle_residual action/future/target_close",
)
_ACTION_PARTS = ("world_vector", "rotation_delta", "gripper_closedness_action", "open_gripper")


@dataclass(frozen=True)
class StepFeature:
    kind: Literal["tensor", "text", "image"]
    dtype: str = "string"
    shape: tuple[int, ...] = ()
    """The shape of one step's value, with -1 for a size that varies."""
    encoding: str = "none"
    is_ragged: bool = False
    """Whether each step holds a sequence of these."""

    @property
    def width(self) -> int:
        return abs(math.prod(self.shape))

    @property
    def is_picture(self) -> bool:
        channels = (1, 3, 4) if self.kind == "image" else (3,)
        is_colour = self.dtype == "uint8" and len(self.shape) == 3 and self.shape[2] in channels
        return is_colour and not self.is_ragged


def read_message(path: Path, message: M) -> M:
    """Fill one of TFDS's own protobuf messages from its JSON form."""
    try:
        return json_format.ParseDict(read_json(path), message, True, None, 3 * limits.NESTING)
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        reason = str(error).splitlines()[0][-200:]
        raise DamagedDataError(f"{path} is not as TFDS writes it: {reason}") from None


def read_step_features(path: Path) -> dict[str, StepFeature]:
    from tensorflow_datasets.core.proto import feature_pb2

    steps = read_message(path, feature_pb2.Feature()).features_dict.features.get("steps")
    if steps is None or not (found := dict(_leaves(steps.sequence.feature, "", False))):
        raise CalibError(f"{path} lists no `steps`, so this is not an RLDS dataset.")
    return found


def _leaves(node: Any, key: str, is_ragged: bool) -> Iterator[tuple[str, StepFeature]]:
    """Flatten the tree of features, and skip the kinds that no robot policy reads."""
    kind = node.WhichOneof("content")
    if kind == "features_dict":
        for name, child in sorted(node.features_dict.features.items()):
            yield from _leaves(child, f"{key}/{name}" if key else name, is_ragged)
    elif kind == "sequence" and not is_ragged:
        yield from _leaves(node.sequence.feature, key, True)
    elif kind == "text" or (kind == "tensor" and node.tensor.dtype == "string"):
        yield key, StepFeature("text", is_ragged=is_ragged)
    elif kind == "class_label":
        yield key, StepFeature("tensor", "int64", is_ragged=is_ragged)
    elif kind in ("tensor", "image"):
        spec = getattr(node, kind)
        encoding = getattr(spec, "encoding", "").lower() or "none"
        yield key, StepFeature(kind, spec.dtype, tuple(spec.shape.dimensions), encoding, is_ragged)


def usual_instruction(features: Mapping[str, StepFeature]) -> list[str]:
    texts = [key for key, f in features.items() if f.kind == "text" and not f.is_ragged]
    others = [key for key in texts if "instruction" in key or "task" in key]
    return first_present(([key] for key in (*_INSTRUCTIONS, *others)), features)


def usual_state(features: Mapping[str, StepFeature]) -> list[str]:
    groups = ([f"observation/{key}" for key in keys.split()] for keys in _STATES)
    return first_present(groups, _numeric(features))


def usual_action(features: Mapping[str, StepFeature]) -> list[str]:
    known = _numeric(features)
    return (
        first_present(map(str.split, _ACTIONS), known)
        or [key for part in _ACTION_PARTS if (key := f"action/{part}") in known]
        or [key for key in known if key.startswith("action/") and "terminate" not in key]
    )


def camera_keys(features: Mapping[str, StepFeature], named: Sequence[str]) -> list[str]:
    channels = {key: f.shape[2] for key, f in features.items() if f.is_picture}
    return [key for key in channels if is_camera_view(key, channels[key], named)]


def unread_cameras(features: Mapping[str, StepFeature]) -> list[str]:
    """The keys that look like colour pictures, but have a type or axis order that is not read."""
    shaped = {key for key, f in features.items() if len(f.shape) == 3 and 3 in f.shape[::2]}
    named = (key for key in features if key in shaped and ("image" in key or "rgb" in key))
    return [key for key in named if not features[key].is_picture and is_camera_view(key, 3)]


def _numeric(features: Mapping[str, StepFeature]) -> list[str]:
    return [key for key, f in features.items() if f.kind == "tensor" and not f.is_ragged]
