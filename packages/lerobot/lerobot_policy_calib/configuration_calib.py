"""The `config.json` of an ONNX policy, and its `--policy.*` flags."""

from dataclasses import dataclass, field
from typing import NoReturn

from lerobot.configs import PreTrainedConfig

NOT_TRAINABLE = "An ONNX policy only acts. Train its original, and quantize that again."


@PreTrainedConfig.register_subclass("calib")
@dataclass
class CalibConfig(PreTrainedConfig):
    chunk_size: int = 1
    n_action_steps: int = 1
    # The motors' order in training, which LeRobot gives to the state and the actions.
    action_feature_names: list[str] | None = None
    # The cameras' renaming in training. LeRobot's commands use their own --rename_map instead.
    rename_map: dict[str, str] = field(default_factory=dict)
    # The number of flow steps. By default it is the checkpoint's.
    num_steps: int | None = None
    # How many CPU threads compute. By default there is one for each core.
    threads: int | None = None
    # The cameras that the policy is meant to run without.
    absent_cameras: list[str] | None = None

    # LeRobot sets this for real-time chunking. As a field, its type would import every policy.
    rtc_config = None

    @property
    def observation_delta_indices(self) -> None:
        return None

    @property
    def action_delta_indices(self) -> list[int]:
        return list(range(self.chunk_size))

    @property
    def reward_delta_indices(self) -> None:
        return None

    def validate_features(self) -> None:
        """calib checks each observation."""

    def get_optimizer_preset(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def get_scheduler_preset(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)
