"""Where Open-X datasets keep their instruction, state and action. The first match wins."""

from collections.abc import Mapping, Sequence

from calib.plugins.datasets.columns import first_present
from calib.plugins.datasets.images import is_camera_view
from calib.plugins.datasets.rlds.features import Feature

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


def instruction(features: Mapping[str, Feature]) -> list[str]:
    texts = [key for key, f in features.items() if f.kind == "text" and not f.is_ragged]
    others = [key for key in texts if "instruction" in key or "task" in key]
    return first_present(([key] for key in (*_INSTRUCTIONS, *others)), features)


def state(features: Mapping[str, Feature]) -> list[str]:
    groups = ([f"observation/{key}" for key in keys.split()] for keys in _STATES)
    return first_present(groups, _numeric(features))


def action(features: Mapping[str, Feature]) -> list[str]:
    known = _numeric(features)
    return (
        first_present(map(str.split, _ACTIONS), known)
        or [key for part in _ACTION_PARTS if (key := f"action/{part}") in known]
        or [key for key in known if key.startswith("action/") and "terminate" not in key]
    )


def cameras(features: Mapping[str, Feature], named: Sequence[str]) -> list[str]:
    channels = {key: f.shape[2] for key, f in features.items() if f.is_picture}
    return [key for key in channels if is_camera_view(key, channels[key], named)]


def unread_cameras(features: Mapping[str, Feature]) -> list[str]:
    """Keys that are named and shaped as colour pictures, in a type or order that is not read."""
    shaped = {key for key, f in features.items() if len(f.shape) == 3 and 3 in f.shape[::2]}
    named = (key for key in features if key in shaped and ("image" in key or "rgb" in key))
    return [key for key in named if not features[key].is_picture and is_camera_view(key, 3)]


def _numeric(features: Mapping[str, Feature]) -> list[str]:
    return [key for key, f in features.items() if f.kind == "tensor" and not f.is_ragged]
