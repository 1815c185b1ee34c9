"""The files of a LeRobot policy checkpoint: features, processor steps, statistics, tokenizer."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.column_names import flat_names
from calib.contracts.episodes import Signal
from calib.files.arrays import Array, index_safetensors, widened
from calib.files.checkpoint import Checkpoint
from calib.processing.normalization import Normalizer
from calib.processing.robot import Robot

DEFAULTS = {"chunk_size": 50, "max_state_dim": 32, "max_action_dim": 32}
_PIPELINES = ("policy_preprocessor.json", "policy_postprocessor.json")
_RELATIVE_STEPS = ("relative_actions_processor", "delta_actions_processor")  # The second: 0.5.1
_KNOWN_STEPS = re.compile(
    r"(rename_observations|to_batch|device|(un)?normalizer|tokenizer|\w+_new_line"
    r"|(relative|delta|absolute)_actions|render_(runtime|training)_messages)_processor"
)


class LeRobotFiles:
    def __init__(
        self,
        checkpoint: Checkpoint,
        config: Mapping[str, Any],
        *,
        own_steps: Sequence[str] = (),
        refused: Sequence[str] = (),
    ) -> None:
        """`own_steps` are the processor steps that the family implements itself. `refused` are the
        options that change what the model sees in ways that are not implemented."""
        self.checkpoint, self.config = checkpoint, config
        is_lost = checkpoint.has(_PIPELINES[1]) and not checkpoint.has(_PIPELINES[0])
        if is_lost and not checkpoint.names_under("normalize_inputs"):  # LeRobot 0.3's statistics
            raise CalibError(
                f"{checkpoint.label} has {_PIPELINES[1]} and no {_PIPELINES[0]}, which says how "
                "its inputs are scaled. Restore that file from the training run."
            )
        pipelines = (checkpoint.json(name)["steps"] for name in filter(checkpoint.has, _PIPELINES))
        steps = [step for pipeline in pipelines for step in pipeline]
        self._steps = {str(step.get("registry_name") or step.get("class")): step for step in steps}
        for option in refused:
            if config.get(option):
                raise CalibError(
                    f"{checkpoint.label} sets {option}={config[option]}, which is not supported. "
                    "Use a checkpoint trained without it."
                )
        for name in sorted(self._steps.keys() - set(own_steps)):
            if not _KNOWN_STEPS.fullmatch(name) and self.step(name).get("enabled", True):
                raise CalibError(
                    f"{checkpoint.label} has the processor step {name}, which is not supported, "
                    "and leaving it out would be wrong. Use a checkpoint trained without it."
                )

    @property
    def camera_slots(self) -> int:
        """How many cameras are configured, the always empty ones included."""
        return len(self._features("input", "VISUAL"))

    @property
    def cameras(self) -> list[str]:
        return [key for key in self._features("input", "VISUAL") if "empty_camera" not in key]

    @property
    def image_shapes(self) -> dict[str, list[int]]:
        return {key: self.config["input_features"][key]["shape"] for key in self.cameras}

    @property
    def filmed(self) -> list[str]:
        """The cameras of the training data, which are those that have saved statistics."""
        keys = (*self.cameras, *self.renames)
        return [key for key in keys if self.statistics("normalizer_processor", key)]

    @property
    def column_names(self) -> dict[Signal, list[str]]:
        """LeRobot saves the action's names, and its rollout orders the state by them too."""
        stated = self.config.get("action_feature_names")
        names = flat_names(stated or (self.relative_step or {}).get("action_names"))
        return {"state": names, "action": names}

    @property
    def renames(self) -> Mapping[str, str]:
        return self.step("rename_observations_processor").get("rename_map") or {}

    @property
    def padded_widths(self) -> tuple[int, int]:
        return self.config["max_state_dim"], self.config["max_action_dim"]

    @property
    def prompt_length(self) -> int:
        stated = self.step("tokenizer_processor").get("max_length")
        return int(stated or self.config["tokenizer_max_length"])

    @property
    def relative_step(self) -> Mapping[str, Any] | None:
        """The step that makes actions relative. LeRobot writes it from 0.5.1 on, enabled or not."""
        return next((self.step(name) for name in _RELATIVE_STEPS if name in self._steps), None)

    def has_step(self, name: str) -> bool:
        return name in self._steps

    def step(self, name: str) -> Mapping[str, Any]:
        """A processor step's settings; empty if there is no such step."""
        return dict(self._steps.get(name, {}).get("config") or {})

    def statistics(self, step: str, key: str) -> dict[str, Array]:
        """The statistics that a processor step keeps of a feature."""
        if file := self._steps.get(step, {}).get("state_file"):
            stored, prefixes = index_safetensors(self.checkpoint.path(file)), [key]
        else:  # LeRobot 0.3 kept them among the weights.
            modules = ("normalize_inputs", "normalize_targets", "unnormalize_outputs")
            prefixes = [f"{module}.buffer_{key.replace('.', '_')}" for module in modules]
            names = () if self.checkpoint.has(_PIPELINES[0]) else self.checkpoint.weight_map
            stored = {n: self.checkpoint.tensor(n) for n in names if n.startswith(tuple(prefixes))}
        return {
            name.rpartition(".")[2]: widened(array.read()).ravel()
            for name, array in stored.items()
            if name.rpartition(".")[0] in prefixes
        }

    def robot(self) -> Robot:
        state = _in_use(self._features("input", "STATE"), "observation.state")
        action = _in_use(self._features("output", "ACTION"), "action")
        if len(state) != 1 or len(action) != 1:
            raise CalibError(
                f"{self.checkpoint.label} should list the features observation.state and action "
                "in its config.json. Use a checkpoint that was trained on a robot's data."
            )
        (state_key,), (action_key,) = state, action
        for_state = self._normalizer("normalizer_processor", state_key, "state")
        for_action = self._normalizer("normalizer_processor", action_key, "action")
        # Fine-tuning leaves the base model's widths in config.json, so the statistics outrank it.
        unnormalizer = self._unnormalizer(action_key, for_action)
        width = for_action.width or (unnormalizer and unnormalizer.width) or action[action_key]
        return Robot(
            self.cameras,
            {
                "state": {state_key: for_state.width or state[state_key]},
                "action": {action_key: width},
            },
            {"state": for_state, "action": for_action},
            unnormalizer,
            self.renames,
            self._relative(width),
            image_shapes=self.image_shapes,
            filmed=self.filmed,
            names=self.column_names,
        )

    def _features(self, side: str, kind: str) -> dict[str, int]:
        features = (self.config.get(f"{side}_features") or {}).items()
        return {key: math.prod(value["shape"]) for key, value in features if value["type"] == kind}

    def _relative(self, width: int) -> list[bool]:
        """Which action columns are relative. LeRobot runs the step, so that outranks
        config.json."""
        config, flag = self.config, bool(self.config.get("use_relative_actions"))
        step = self.relative_step
        if step is None:
            step = {
                "enabled": flag,
                "exclude_joints": config.get("relative_exclude_joints"),
                "action_names": config.get("action_feature_names"),
            }
        if "use_relative_actions" in config and bool(step.get("enabled")) != flag:
            warn(
                f"{self.checkpoint.label} has use_relative_actions={flag} in config.json, and its "
                "processor says otherwise. The processor is what LeRobot runs, so it is followed."
            )
        if not step.get("enabled"):
            return []
        excluded = [str(word).lower() for word in step.get("exclude_joints") or () if word]
        names = [str(name).lower() for name in step.get("action_names") or ()] + [""] * width
        return [not any(word in name for word in excluded) for name in names[:width]]

    def _unnormalizer(self, key: str, forward: Normalizer) -> Normalizer | None:
        if "unnormalizer_processor" not in self._steps:
            return None
        backward = self._normalizer("unnormalizer_processor", key, "action")
        if not backward.is_complete:
            return None
        if forward.width and backward.width not in (None, forward.width):
            raise CalibError(
                f"{self.checkpoint.label} has statistics for {forward.width} action values in its "
                f"preprocessor, and for {backward.width} in its postprocessor. Use the files of "
                "one training run."
            )
        if forward.is_complete and not forward.scales_as(backward):
            warn(
                f"The action statistics of {self.checkpoint.label} differ between its "
                "preprocessor and its postprocessor. As in LeRobot, targets are scaled by the "
                "first and answers by the second. Check that the files belong together."
            )
        return backward

    def _normalizer(self, step: str, key: str, signal: Signal) -> Normalizer:
        settings = self.step(step)
        modes = settings.get("norm_map") or self.config.get("normalization_mapping") or {}
        if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
            raise CalibError(
                f"{self.checkpoint.label} normalises images by {modes['VISUAL']}, which is not "
                "supported. Use a checkpoint whose VISUAL mode is IDENTITY."
            )
        statistics, is_old = self.statistics(step, key), not self.checkpoint.has(_PIPELINES[0])
        if is_old and any((values == math.inf).all() for values in statistics.values()):
            statistics = {}  # LeRobot 0.3 filled those that it had not been given with infinity.
        mode, eps = modes.get(signal.upper(), "IDENTITY"), settings.get("eps", 1e-8)
        chosen = settings.get("normalize_observation_keys")
        if signal == "state" and chosen is not None and key not in chosen:
            mode = "IDENTITY"
        return Normalizer(mode, statistics, eps, always_add_eps=is_old, signal=signal)


def _in_use(features: Mapping[str, int], usual: str) -> Mapping[str, int]:
    """LeRobot lists every column of the training data, and a policy reads one of each kind."""
    return {usual: features[usual]} if usual in features else features
