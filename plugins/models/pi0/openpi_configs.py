"""What openpi keeps in the code of a training config, and so is not in a checkpoint's files."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from calib.base import limits
from calib.base.options import Options

_Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
_Run = Annotated[int, Field(ge=-limits.WIDTH, le=limits.WIDTH)]
ALOHA_WIDTH = 14


class OpenpiSettings(Options):
    """The keys of `model.openpi`. Where openpi has a field for one, it has that field's name."""

    cameras: Annotated[list[str], Field(min_length=1, max_length=3)] | None = None
    """A name for each slot that is not masked, in the order base, left wrist, right wrist."""
    delta_actions: list[_Run] | None = None
    """The arguments of `make_bool_mask`: runs of relative columns, and negative, absolute ones."""
    adapt_to_pi: bool | None = None
    action_horizon: Annotated[int, Field(ge=1, le=limits.CHUNK)] | None = None
    discrete_state_input: bool | None = None
    max_token_len: _Width | None = None
    use_quantile_norm: bool | None = None
    asset_id: str | None = None
    state_width: _Width | None = None
    action_width: _Width | None = None


_LIBERO = {
    "cameras": ["image", "wrist_image"],
    "delta_actions": [],
    "adapt_to_pi": False,
    "action_width": 7,
    "asset_id": "physical-intelligence/libero",
}
_DROID = {
    "cameras": ["exterior_image_1_left", "wrist_image_left"],
    "delta_actions": [],
    "adapt_to_pi": False,
    "action_width": 8,
    "asset_id": "droid",
}
_DROID_POSITIONS = _DROID | {"delta_actions": [7, -1]}
_ALOHA = {
    "cameras": ["cam_high", "cam_left_wrist", "cam_right_wrist"],
    "delta_actions": [6, -1, 6, -1],
    "adapt_to_pi": True,
    "action_width": ALOHA_WIDTH,
    "asset_id": "trossen",
}
_ALOHA_SIM = _ALOHA | {
    "cameras": ["cam_high"],
    "delta_actions": [],
    "asset_id": "lerobot/aloha_sim_transfer_cube_human",
}


def _pi0(robot: Mapping[str, Any], horizon: int, **changes: Any) -> dict[str, Any]:
    return {
        "pi05": False,
        "discrete_state_input": False,
        "action_horizon": horizon,
        **robot,
        **changes,
    }


def _pi05(robot: Mapping[str, Any], horizon: int, **changes: Any) -> dict[str, Any]:
    return _pi0(robot, horizon, pi05=True, discrete_state_input=True) | changes


CONFIGS = {
    "pi0_aloha": _pi0(_ALOHA, 50),
    "pi0_aloha_towel": _pi0(_ALOHA, 50),
    "pi0_aloha_tupperware": _pi0(_ALOHA, 50),
    "pi0_aloha_pen_uncap": _pi0(_ALOHA, 50),
    "pi0_aloha_sim": _pi0(_ALOHA_SIM, 50),
    "pi0_droid": _pi0(_DROID, 10),
    "pi0_droid_jointpos_polaris": _pi0(_DROID_POSITIONS, 10, max_token_len=100),
    "pi0_droid_jointpos_100k_polaris": _pi0(_DROID_POSITIONS, 10, max_token_len=100),
    "pi0_libero": _pi0(_LIBERO, 50, delta_actions=[6, -1]),
    "pi0_libero_low_mem_finetune": _pi0(_LIBERO, 50, delta_actions=[6, -1]),
    "pi05_aloha": _pi05(_ALOHA, 50),
    "pi05_aloha_pen_uncap": _pi05(_ALOHA, 50),
    "pi05_droid": _pi05(_DROID, 15),
    "pi05_droid_finetune": _pi05(_DROID, 16),
    "pi05_full_droid_finetune": _pi05(_DROID_POSITIONS, 16),
    "pi05_droid_jointpos_polaris": _pi05(_DROID_POSITIONS, 15),
    "pi05_libero": _pi05(_LIBERO, 10, discrete_state_input=False),
}
"""openpi's own configs of pi0 and pi0.5, as of its commit 15a9616."""


def recorded_settings(fields: Mapping[str, Any], is_stock: bool) -> dict[str, Any]:
    """The settings among the fields that a checkpoint records. A data config's flags count only
    for one of openpi's own, since a copy of its class may give them another meaning."""
    keys = ["action_horizon", "discrete_state_input", "max_token_len"]
    settings = {key: fields[key] for key in keys if key in fields}
    if is_stock and "adapt_to_pi" in fields:
        settings["adapt_to_pi"] = fields["adapt_to_pi"]
    runs = {"extra_delta_transform": [6, -1], "use_delta_joint_actions": [6, -1, 6, -1]}
    for flag in runs.keys() & fields.keys() if is_stock else ():
        settings["delta_actions"] = runs[flag] if fields[flag] else []
    return settings
