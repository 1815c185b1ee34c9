"""Settles how an openpi checkpoint is run, from its files, its training config and the keys.

openpi keeps most settings in the code of a training config, and not in the checkpoint's files.
"""

from collections.abc import Mapping
from functools import cached_property
from math import isqrt
from typing import Annotated, Any

import numpy as np
from pydantic import Field

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, shortlist, suggest
from calib.base.notices import log, warn
from calib.base.options import Options
from calib.contracts.episodes import Signal
from calib.files import openpi
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.pi0.processor import PATCH
from calib.processing.normalization import Normalizer, Scaler, sound_statistics
from calib.processing.robot import SIGNALS, Robot

_Width = Annotated[int, Field(ge=1, le=limits.WIDTH)]
_Run = Annotated[int, Field(ge=-limits.WIDTH, le=limits.WIDTH)]
ALOHA_WIDTH = 14
_EPS = 1e-6
_RESTORE = "Restore its norm_stats.json."
_EXAMPLES = {
    "cameras": "[base,left_wrist]",
    "delta_actions": "[6,-1]",
    "action_horizon": "50",
    "discrete_state_input": "true",
    "adapt_to_pi": "false",
}
"""The settings that have no default, each with a value to show its form."""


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


class OpenpiNormalizer(Normalizer):
    @cached_property
    def scaler(self) -> Scaler:
        """openpi adds its epsilon both ways. It works in float64, which decides a state's bins."""
        first, second = self.pair
        if self.mode == "MEAN_STD":
            return Scaler.around(first, second + self.eps)
        return Scaler.over(first, second - first + self.eps)


class OpenpiFiles:
    def __init__(self, checkpoint: Checkpoint, is_pi05: bool, prompt_length: int) -> None:
        self._checkpoint, self._is_pi05 = checkpoint, is_pi05
        self._defaults = {"max_token_len": prompt_length, "use_quantile_norm": is_pi05}
        self._recorded = openpi.recorded(checkpoint)
        self._layout = f"{checkpoint.label} is in openpi's layout"
        variants = (
            self._recorded.get(f"{part}_variant") for part in ("paligemma", "action_expert")
        )
        if checkpoint.has("config.json") and any("lora" in str(variant) for variant in variants):
            warn(
                f"{checkpoint.label} was converted from a LoRA fine-tune, and openpi's script "
                "drops the adapters. Unless you merged them first, it lacks what they learnt."
            )

    @cached_property
    def sizes(self) -> dict[str, Any]:
        """Under LeRobot's names. openpi's code fixes all but the padded width."""
        checkpoint, side = self._checkpoint, 224
        width = self._recorded.get("action_dim", 32)
        if openpi.has_weights_at_hand(checkpoint):
            for name in checkpoint.weight_map:
                if name.endswith("action_in_proj.weight"):
                    width = checkpoint.tensor(name).shape[-1]
                elif name.endswith("embeddings.position_embedding.weight"):
                    side = PATCH * isqrt(checkpoint.tensor(name).shape[0])
        if type(width) is not int:
            raise DamagedDataError(f"{self._layout}, and its action_dim is no number. Restore it.")
        return {
            "image_resolution": [side, side],
            "max_state_dim": width,
            "max_action_dim": width,
            "num_inference_steps": 10,
            "paligemma_variant": self._recorded.get("paligemma_variant", "gemma_2b"),
        }

    def settle(self, name: str | None, keys: OpenpiSettings) -> tuple[OpenpiSettings, Robot]:
        """Every setting, and the robot that they describe. `name` is that of a training config."""
        given = keys.model_dump(exclude_none=True)
        config = self._config(name, given)
        found = self._defaults | config | given
        found["asset_id"] = self._asset(given.get("asset_id"), config.get("asset_id"))
        normalizers = {}
        for signal in SIGNALS:
            key = f"{signal}_width"
            normalizers[signal] = self._normalizer(signal, found, is_given=key in given)
            found[key] = normalizers[signal].width
        fits_aloha = found["state_width"] == found["action_width"] == ALOHA_WIDTH
        if not fits_aloha and found.setdefault("adapt_to_pi", False):
            raise CalibError(
                f"{self._layout}, and adapt_to_pi needs ALOHA's {ALOHA_WIDTH} state and action "
                f"values, where it has {found['state_width']} and {found['action_width']}. "
                "Correct model.openpi_config or model.openpi."
            )
        if not self._is_pi05:
            found["discrete_state_input"] = False  # openpi passes it on for pi0.5 alone.
        self._require_settled(found)
        settings = OpenpiSettings.parse(found, "model.openpi")
        if settings != keys:
            told = ", ".join(f"{key}={value}" for key, value in settings)
            log.info("%s, and is run with %s.", self._layout, told)
        return settings, self._robot(found, normalizers)

    def _config(self, name: str | None, given: Mapping[str, Any]) -> dict[str, Any]:
        """The settings of the named or the recorded training config, and those in the files."""
        own = str(self._recorded.get("name", ""))
        if name is not None and name not in CONFIGS:
            raise CalibError(
                f"model.openpi_config={name} is none of openpi's configs of pi0 and pi0.5. "
                f"{suggest(name, CONFIGS)} Describe a config of your own with model.openpi "
                "instead (docs/checkpoints.md)."
            )
        stock = dict(CONFIGS.get(name or own, {}))
        recorded = recorded_settings(self._recorded, is_stock=own in CONFIGS)
        if stock.pop("pi05", self._is_pi05) != self._is_pi05:
            raise CalibError(
                f"{self._layout} and is run as {'pi0.5' if self._is_pi05 else 'pi0'}, which the "
                f"config {name or own} is not. Correct model.openpi_config."
            )
        for key in sorted(recorded.keys() & stock.keys() - given.keys()):
            if name not in (None, own) and recorded[key] != stock[key]:
                raise CalibError(
                    f"{self._layout} and records {key}={recorded[key]}, where the config {name} "
                    f"has {stock[key]}. Correct model.openpi_config, or choose with "
                    f"'model.openpi={{{key}:VALUE}}'."
                )
        return stock | recorded

    def _asset(self, given: str | None, usual: str | None) -> str:
        files = openpi.statistics_files(self._checkpoint)
        if not files:
            raise CalibError(
                f"{self._layout}, but has no assets/ASSET_ID/norm_stats.json, so its actions would "
                "mean nothing. Copy the folder assets of the JAX checkpoint or the training run "
                "into it; openpi's conversion often leaves that out."
            )
        chosen = given or (next(iter(files)) if len(files) == 1 else usual)
        if chosen is None or chosen not in files:
            raise CalibError(
                f"{self._layout}, and has statistics for {shortlist(files, 30)}. Name its training "
                "config with model.openpi_config, or choose with 'model.openpi={asset_id:NAME}'."
            )
        return chosen

    def _normalizer(self, signal: Signal, found: Mapping[str, Any], is_given: bool) -> Normalizer:
        """openpi used to pad before it took statistics, so those may end in columns of zeros."""
        file = openpi.statistics_files(self._checkpoint)[found["asset_id"]]
        stated = self._checkpoint.json(file)["norm_stats"][
            "actions" if signal == "action" else signal
        ]
        mode = "QUANTILES" if found["use_quantile_norm"] else "MEAN_STD"
        names = ("mean", "std", *(("q01", "q99") if mode == "QUANTILES" else ()))
        arrays = sound_statistics(stated, names, signal, _RESTORE)
        stored = used = len(arrays[0])
        if stored == self.sizes["max_action_dim"]:
            used = len(np.trim_zeros(np.abs(arrays[0]) + arrays[1], "b"))
        width = found.get(f"{signal}_width", used)
        if not 0 < width <= stored or (width < used and not is_given):
            raise CalibError(
                f"{self._layout}, and has statistics for {used} {signal} values, where {width} "
                f"are expected. Correct model.openpi_config, or give the right number with "
                f"'model.openpi={{{signal}_width:N}}'."
            )
        statistics = {name: values[:width] for name, values in zip(names, arrays, strict=True)}
        return OpenpiNormalizer(mode, statistics, _EPS, signal=signal)

    def _require_settled(self, found: Mapping[str, Any]) -> None:
        if missing := [key for key in _EXAMPLES if key not in found]:
            example = "pi05_libero" if self._is_pi05 else "pi0_droid"
            keys = ",".join(f"{key}:{_EXAMPLES[key]}" for key in missing)
            raise CalibError(
                f"{self._layout}, whose files do not say how it was trained. If it was with one of "
                f"openpi's own configs, name that, as in model.openpi_config={example}. Otherwise "
                f"give your config's values in the form 'model.openpi={{{keys}}}' "
                "(docs/checkpoints.md)."
            )

    def _robot(self, found: Mapping[str, Any], normalizers: Mapping[Signal, Normalizer]) -> Robot:
        cameras, runs = found["cameras"], found["delta_actions"]
        if len(set(cameras)) < len(cameras):
            raise CalibError("model.openpi names a camera twice. Give each slot its own name.")
        relative = [run > 0 for run in runs for _ in range(min(abs(run), found["action_width"]))]
        widths = {signal: {str(signal): found[f"{signal}_width"]} for signal in SIGNALS}
        return Robot(cameras, widths, normalizers, relative=relative)
