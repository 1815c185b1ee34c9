"""Made-up observations that fit a policy."""

import numpy as np

from calib.contracts.observation import Observation


def observe(policy, seed=0, task="open the drawer"):
    random, processor = np.random.default_rng(seed), policy.processor
    shape = (2, 40, 48, 3) if processor.takes_history else (40, 48, 3)
    images = {camera: random.integers(0, 256, shape, np.uint8) for camera in policy.cameras}
    state = random.uniform(-1, 1, processor.state_width) if processor.state_width else None
    return Observation(images, state, task)


def noise_for(policy, seed=0):
    shape = policy.processor.noise_shape
    return np.random.default_rng(seed).standard_normal(shape, np.float32) if shape else None
