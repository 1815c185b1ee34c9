"""An ONNX policy as one of LeRobot's. It turns tensors into arrays, and calib does the acting."""

import logging
from collections import deque
from pathlib import Path
from typing import Any, NoReturn, Self

import torch
from huggingface_hub import snapshot_download
from lerobot.configs import PreTrainedConfig
from lerobot.policies import PreTrainedPolicy, RTCConfig
from lerobot.utils.feature_spec import FeatureSpec
from torch import Tensor

from lerobot_policy_calib.configuration_calib import NOT_TRAINABLE, CalibConfig

try:
    from calib import load_policy
    from calib.serve.lerobot import LeRobotAdapter
except ImportError as error:
    raise ImportError(
        f"This policy runs in calib, which is missing or too old ({error}). From the root of "
        "calib's repository, run: pip install ./packages/robot"
    ) from None

_log = logging.getLogger(__name__)
_HUB_OPTIONS = ("revision", "token", "cache_dir", "force_download", "local_files_only")


class CalibPolicy(PreTrainedPolicy):
    config_class = CalibConfig
    name = "calib"
    config: CalibConfig

    def __init__(self, config: CalibConfig, folder: Path | None = None, **unused: Any) -> None:
        super().__init__(config)
        if folder is None:
            raise ValueError("Give the folder of `calib quantize target=onnx` as --policy.path.")
        if not 1 <= config.n_action_steps <= config.chunk_size:
            raise ValueError(
                f"n_action_steps={config.n_action_steps} is not valid. Give from 1 to the "
                f"{config.chunk_size} actions that the policy predicts."
            )
        options = {"num_steps": config.num_steps, "absent_cameras": config.absent_cameras}
        self.adapter = LeRobotAdapter(load_policy(folder, threads=config.threads, **options))
        self._action_queue: deque[Tensor] = deque()
        # It has no parameters, by which other policies know where `.to` has moved them.
        self.register_buffer("_place", torch.empty(0, device=config.device), persistent=False)

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, **options: Any
    ) -> Self:
        folder = Path(pretrained_name_or_path)
        if not folder.is_dir():
            hub = {key: options[key] for key in _HUB_OPTIONS if key in options}
            folder = Path(snapshot_download(folder.as_posix(), **hub))
        return cls(config or PreTrainedConfig.from_pretrained(folder), folder).eval()

    def reset(self) -> None:
        self._action_queue.clear()

    def select_action(self, batch: dict[str, Any], noise: Tensor | None = None) -> Tensor:
        if not self._action_queue:
            chunk = self.predict_action_chunk(batch, noise)
            self._action_queue.extend(chunk[:, : self.config.n_action_steps].unbind(1))
        return self._action_queue.popleft()

    def predict_action_chunk(
        self,
        batch: dict[str, Any],
        noise: Tensor | None = None,
        *,
        inference_delay: int | None = None,
        prev_chunk_left_over: Tensor | None = None,
        execution_horizon: int | None = None,
    ) -> Tensor:
        """[batch, chunk, action width], in the robot's units. So is `prev_chunk_left_over`."""
        if noise is None:  # It comes from torch, so that LeRobot's seed gives the original's noise.
            shape = self.adapter.policy.processor.noise_shape
            assert shape is not None
            noise = torch.randn(len(batch["observation.state"]), *shape, device=self._place.device)
        guidance: dict[str, Any] = {}
        rtc: RTCConfig | None = self.config.rtc_config
        if prev_chunk_left_over is not None and rtc is not None and rtc.enabled:
            horizon = rtc.execution_horizon if execution_horizon is None else execution_horizon
            guidance = {
                "left_over": _array(prev_chunk_left_over[..., :horizon, :]),
                "delay": inference_delay or 0,
                "schedule": rtc.prefix_attention_schedule.name.lower(),
                "max_weight": rtc.max_guidance_weight,
            }
            _log.debug("Guiding a chunk: horizon=%d delay=%d", horizon, guidance["delay"])
        arrays = {key: _array(value) for key, value in batch.items()}
        chunks = self.adapter.chunks(arrays, _array(noise), **guidance)
        return torch.from_numpy(chunks).to(self._place.device)

    def supports_rtc(self) -> bool:
        return True

    def validate_chunk_input_features(self, features: tuple[FeatureSpec, ...]) -> None:
        """Images may have any size, and spare cameras may be left out. The server then warms the
        policy up, which checks the shapes."""
        self.adapter.camera_keys([feature.name for feature in features])

    def forward(self, batch: dict[str, Tensor]) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def get_optim_params(self) -> NoReturn:
        raise NotImplementedError(NOT_TRAINABLE)

    def _save_pretrained(self, save_directory: Path) -> NoReturn:
        raise NotImplementedError("An ONNX policy is its folder. Copy or upload that.")


def _array(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else value
