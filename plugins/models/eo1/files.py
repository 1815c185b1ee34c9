"""EO-1's two checkpoint layouts, native and LeRobot, behind one set of names."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from calib.base.errors import CalibError, shortlist, suggest
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.common.lerobot_files import LeRobotFiles
from calib.plugins.models.common.normalization import Normalizer
from calib.plugins.models.common.qwen_grid import CHAT_TEMPLATE, ImageSettings
from calib.plugins.models.common.robot import Robot
from calib.plugins.models.common.text import Vocabulary, read_chat_template

ACTIVATIONS = ("linear", "relu", "gelu", "silu", "tanh")
_ADDED_BY_LEROBOT = [
    f"<|{name}|>"
    for name in (
        "action_start",
        "action_pad",
        "action_end",
        "state_start",
        "state_pad",
        "state_end",
        "vla",
    )
]
_VIDEO_SETTINGS = "video_preprocessor_config.json"


class EO1Files:
    def __init__(self, location: str, revision: str | None, base: str | None) -> None:
        self.checkpoint = Checkpoint(location, revision)
        config = self.config = self.checkpoint.config("eo1", "eo1")
        self.is_native = "model_type" in config
        if config.get("action_act", "linear") not in ACTIVATIONS:
            raise CalibError(
                f"{location} has action_act={config['action_act']}, which is not supported. "
                f"Use a checkpoint with one of: {', '.join(ACTIVATIONS)}."
            )
        self.base = (
            None if self.is_native else Checkpoint(base or config["vlm_base"], key="model.base")
        )
        processor, backbone = self.base or self.checkpoint, config.get("vlm_config") or config
        self.text_config = backbone.get("text_config") or backbone
        self.vision_config = backbone["vision_config"]
        self.vocabulary = Vocabulary(processor, added=[] if self.is_native else _ADDED_BY_LEROBOT)
        self.template = read_chat_template(processor, CHAT_TEMPLATE)
        self.images = self.videos = ImageSettings.read(processor.json("preprocessor_config.json"))
        if processor.has(_VIDEO_SETTINGS):
            self.videos = ImageSettings.read(processor.json(_VIDEO_SETTINGS))
        self.action_width, self.denoise_steps = (
            config["max_action_dim"],
            config["num_denoise_steps"],
        )
        if self.is_native:
            settings = self.checkpoint.json("processor_config.json").get("robot_config") or {}
            self._robots: Mapping[str, Any] = settings
            self.chunk = settings.get("action_chunk_size") or config["action_chunk_size"]
            self.state_width = settings.get("max_state_dim") or self.action_width
        else:
            self.chunk, self.state_width = config["chunk_size"], config["max_state_dim"]
            limits = {f"{end}_pixels": config.get(f"image_{end}_pixels") for end in ("min", "max")}
            self.images = replace(self.images, **{k: v for k, v in limits.items() if v})
        self.heads = "" if self.is_native else "model."
        self.head = f"{self.heads}vlm_backbone.lm_head.weight"

    @property
    def language_model(self) -> str:
        return self._prefix("norm.weight", "model.language_model.", "model.")

    @property
    def visual(self) -> str:
        return self._prefix("merger.ln_q.weight", "visual.", "model.visual.")

    @property
    def table(self) -> str:
        """Of a tied pair, either may be the one that was saved."""
        return self.checkpoint.first_of(f"{self.language_model}embed_tokens.weight", self.head)

    def _prefix(self, probe: str, *candidates: str) -> str:
        """transformers renamed these modules, and checkpoints exist from both sides of that."""
        names = (f"{self.heads}vlm_backbone.{candidate}{probe}" for candidate in candidates)
        return self.checkpoint.first_of(*names).removesuffix(probe)

    def robot(self, name: str | None) -> Robot:
        if not self.is_native:
            files = LeRobotFiles(self.checkpoint, self.config)
            files.refuse()
            return files.robot()
        robots, name = self._robots, self._choose_robot(name)
        state, action = (
            {key: math.prod(robots["features"][name][key]["shape"]) for key in robots[select][name]}
            for select in ("select_state_keys", "select_action_keys")
        )
        for_state, for_action = (self._normalizer(name, list(keys)) for keys in (state, action))
        return Robot(robots["select_video_keys"][name], state, action, for_state, for_action)

    def _choose_robot(self, name: str | None) -> str:
        known = list(self._robots.get("features") or ())
        if not known:
            raise CalibError(
                f"{self.checkpoint.label} describes no robot (robot_config in its "
                "processor_config.json). Use a checkpoint that was fine-tuned on a robot's data."
            )
        if name is None and len(known) > 1:
            raise CalibError(
                f"{self.checkpoint.label} knows several robots. Choose with model.robot: "
                f"{shortlist(known, 30)}."
            )
        name = (name or known[0]).replace("/", ".")
        if name not in known:
            raise CalibError(f"model.robot={name} is not in the checkpoint. {suggest(name, known)}")
        return name

    def _normalizer(self, robot: str, keys: Sequence[str]) -> Normalizer:
        stated = [(self._robots.get("stats") or {}).get(robot, {}).get(key, {}) for key in keys]
        statistics = {
            name: [value for part in stated for value in part[name]]
            for name in ("mean", "std", "min", "max")
            if all(name in part for part in stated)
        }
        mode = self._robots.get("state_mode") or "MEAN_STD"
        return Normalizer(mode, statistics, always_add_eps=True)
