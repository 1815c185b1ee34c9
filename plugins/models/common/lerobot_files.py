"""The files of a LeRobot policy checkpoint: features, processor steps, statistics, tokenizer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from calib.base.errors import CalibError
from calib.files.arrays import index_safetensors, widened
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.normalization import Normalizer
from calib.plugins.models.common.robot import Robot
from calib.plugins.models.common.text import Vocabulary

_PREPROCESSOR = "policy_preprocessor.json"


class LeRobotFiles:
    def __init__(self, checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
        self.checkpoint, self.config = checkpoint, config
        steps = checkpoint.json(_PREPROCESSOR)["steps"] if checkpoint.has(_PREPROCESSOR) else []
        self._steps = {step.get("registry_name"): step for step in steps}

    @property
    def camera_slots(self) -> int:
        """How many cameras are configured, the always empty ones included."""
        return len(self._features("input", "VISUAL"))

    def step(self, name: str) -> Mapping[str, Any]:
        """A preprocessor step's settings; empty if there is no such step."""
        return dict(self._steps.get(name, {}).get("config") or {})

    def refuse(self, *options: str) -> None:
        """Options that change what the model sees in ways that are not implemented."""
        for option in (*options, "use_peft"):
            if self.config.get(option):
                raise CalibError(
                    f"{self.checkpoint.label} sets {option}={self.config[option]}, which is not "
                    "supported. Use a checkpoint trained without it."
                )

    def robot(self) -> Robot:
        state, action = self._features("input", "STATE"), self._features("output", "ACTION")
        state = {key: state[key] for key in state if key == "observation.state" or len(state) == 1}
        if len(state) != 1 or len(action) != 1:
            raise CalibError(
                f"{self.checkpoint.label} should list one STATE and one ACTION feature in its "
                "config.json. Use a checkpoint that was trained on a robot's data."
            )
        cameras = [key for key in self._features("input", "VISUAL") if "empty_camera" not in key]
        return Robot(
            cameras,
            state,
            action,
            self._normalizer(min(state), "STATE", ("normalize_inputs",)),
            self._normalizer(min(action), "ACTION", ("normalize_targets", "unnormalize_outputs")),
            self.step("rename_observations_processor").get("rename_map") or {},
        )

    def own_vocabulary(self) -> Vocabulary | None:
        """Only newer checkpoints bring their tokenizer."""
        folders = (f for f in ("tokenizer/", "") if self.checkpoint.has(f"{f}tokenizer.json"))
        return next((Vocabulary(self.checkpoint, folder) for folder in folders), None)

    def _features(self, side: str, kind: str) -> dict[str, int]:
        features = (self.config.get(f"{side}_features") or {}).items()
        return {key: math.prod(value["shape"]) for key, value in features if value["type"] == kind}

    def _normalizer(self, key: str, kind: str, old_modules: Sequence[str]) -> Normalizer:
        settings = self.step("normalizer_processor")
        modes = settings.get("norm_map") or self.config.get("normalization_mapping") or {}
        if modes.get("VISUAL", "IDENTITY") != "IDENTITY":
            raise CalibError(
                f"{self.checkpoint.label} normalises images by {modes['VISUAL']}, which is not "
                "supported. Use a checkpoint whose VISUAL mode is IDENTITY."
            )
        if file := self._steps.get("normalizer_processor", {}).get("state_file"):
            stored, prefixes = index_safetensors(self.checkpoint.path(file)), [key]
        else:  # LeRobot 0.3 kept the statistics among the weights.
            prefixes = [f"{module}.buffer_{key.replace('.', '_')}" for module in old_modules]
            names = () if self._steps else self.checkpoint.weight_map
            stored = {n: self.checkpoint.tensor(n) for n in names if n.startswith(tuple(prefixes))}
        statistics = {
            name.rpartition(".")[2]: widened(array.read())
            for name, array in stored.items()
            if name.rpartition(".")[0] in prefixes
        }
        mode, eps = modes.get(kind, "IDENTITY"), settings.get("eps", 1e-8)
        return Normalizer(mode, statistics, eps, always_add_eps=not self._steps)
