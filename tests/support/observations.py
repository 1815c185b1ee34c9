"""Made-up observations that fit a policy, and what its network makes of them."""

import numpy as np

from calib.contracts.engine import answers
from calib.contracts.observation import Observation
from calib.nn.engine import TorchEngine


def observe(policy, seed=0, task="open the drawer"):
    random, processor = np.random.default_rng(seed), policy.processor
    shape = (2, 40, 48, 3) if processor.takes_history else (40, 48, 3)
    images = {camera: random.integers(0, 256, shape, np.uint8) for camera in policy.cameras}
    state = random.uniform(-1, 1, processor.state_width) if processor.state_width else None
    return Observation(images, state, task)


def noise_for(policy, seed=0):
    shape = policy.processor.noise_shape
    return np.random.default_rng(seed).standard_normal(shape, np.float32) if shape else None


def embeddings(policy, batch):
    """Each sample's `inputs_embeds`."""
    with policy.engine.acting():
        return [one["inputs_embeds"] for one in policy.engine.embeddings(batch)]


def outputs(network, batch):
    """Each sample's logits if there are any, or else its actions or values, with gradients."""
    found = answers(TorchEngine(network), batch, ["logits", "actions", "values"])
    return [next(iter(one.values())) for one in found]
