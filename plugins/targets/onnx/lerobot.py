"""Lets LeRobot's commands open an ONNX policy, through the plugin in packages/lerobot."""

import json
import shlex
from pathlib import Path
from typing import Any

from calib.files.compact import MODEL_CONFIG
from calib.policy.model import PolicyModel
from calib.processing.robot import RobotProcessor

_CONFIG = "config.json"


def lerobot_config(model: PolicyModel) -> dict[str, Any] | None:
    """The plugin's configuration, if LeRobot saved the checkpoint and it sees no history."""
    checkpoint, processor = model.checkpoint, model.deployed_processor()
    stated = checkpoint.json(_CONFIG).get("input_features") if checkpoint.has(_CONFIG) else None
    if not (stated and isinstance(processor, RobotProcessor)) or any(processor.frame_offsets):
        return None
    robot = processor.robot
    # Fine-tuning leaves the base model's widths in config.json, so those come from the processor.
    state = {"observation.state": {"type": "STATE", "shape": [processor.state_width]}}
    return {
        "type": "calib",
        "input_features": {slot: stated[slot] for slot in stated if slot in robot.camera_names}
        | state,
        "output_features": {"action": {"type": "ACTION", "shape": [processor.action_width]}},
        "chunk_size": processor.chunk,
        "n_action_steps": min(model.actions_per_chunk or processor.chunk, processor.chunk),
        "action_feature_names": list(robot.names.get("action") or ()) or None,
        "rename_map": dict(robot.renames),
        "device": "cpu",
        "push_to_hub": False,
    }


def open_to_lerobot(model: PolicyModel, folder: Path) -> None:
    """LeRobot chooses a policy's class by config.json, so the model's own makes way."""
    if config := lerobot_config(model):
        (folder / _CONFIG).rename(folder / MODEL_CONFIG)
        (folder / _CONFIG).write_text(json.dumps(config, indent=4) + "\n", "utf-8")


def lerobot_commands(model: PolicyModel) -> list[str]:
    if not (config := lerobot_config(model)):
        return []
    words = ["--robot.type=ROBOT", "--task=TASK"]
    if config["rename_map"]:  # LeRobot's commands replace the checkpoint's renaming with their own.
        words.append(f"--rename_map={shlex.quote(json.dumps(config['rename_map']))}")
    return [
        "For LeRobot, install from calib's repository, and add your robot's usual flags. "
        "Where calib is installed already, leave out ./packages/robot.",
        "pip install ./packages/robot ./packages/lerobot",
        " ".join(["lerobot-rollout --policy.path={folder}", *words]),
    ]
