"""Run by LeRobot's interpreter: CHECKPOINT OBSERVATIONS.npz ACTIONS.npy."""

import sys

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from safetensors.torch import load_model

folder, observations, result = sys.argv[1:]
config = PreTrainedConfig.from_pretrained(folder)
config.device = "cpu"
policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
# It builds some modules in bfloat16, which rounds what they are given.
load_model(policy.float(), f"{folder}/model.safetensors", strict=True)
before, after = make_pre_post_processors(config, folder)
given, chunks = np.load(observations), []
for number, task in enumerate(given["task"]):
    frame = {key: torch.tensor(given[key][number]) for key in given if key.startswith("observ")}
    frame |= {key: value.permute(2, 0, 1) / 255 for key, value in frame.items() if value.ndim == 3}
    noise = torch.tensor(given["noise"][number])[None]
    chunks += after(policy.predict_action_chunk(before(frame | {"task": str(task)}), noise=noise))
np.save(result, torch.stack(chunks).numpy())
