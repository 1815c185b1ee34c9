"""LeRobot's own class, between its own preprocessor and postprocessor."""

from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from safetensors.torch import load_model

from benchmarks.peers.worker import Loaded


def load(checkpoint: Path, float32: bool, threads: int) -> Loaded:
    torch.set_num_threads(threads)
    config = PreTrainedConfig.from_pretrained(checkpoint)
    config.device = "cpu"
    policy = get_policy_class(config.type).from_pretrained(checkpoint, config=config, strict=True)
    if float32:  # It builds some modules in bfloat16, which has rounded what they were given.
        load_model(policy.float(), checkpoint / "model.safetensors", strict=True)
    before, after = make_pre_post_processors(config, str(checkpoint))

    @torch.inference_mode()
    def act(images: dict[str, Any], state: Any, task: str, noise: Any) -> Any:
        frame = {name: torch.tensor(image).permute(2, 0, 1) / 255 for name, image in images.items()}
        frame |= {"observation.state": torch.tensor(state, dtype=torch.float32), "task": task}
        chunks = policy.predict_action_chunk(before(frame), noise=torch.tensor(noise)[None])
        return after(chunks)[0].float().numpy()

    return act, f"lerobot {version('lerobot')}, torch {torch.__version__}"
