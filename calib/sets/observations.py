"""An observation as the arrays of a sample, and back. Its task is in the frames table."""

import numpy as np

from calib.contracts.observation import Observation
from calib.contracts.sample import Sample

_IMAGES = "images."


def as_sample(observation: Observation) -> Sample:
    sample = {_IMAGES + camera: frames for camera, frames in observation.images.items()}
    if observation.state is not None:
        sample["state"] = np.asarray(observation.state, np.float32)
    return sample


def as_observation(sample: Sample, task: str) -> Observation:
    images = {key.removeprefix(_IMAGES): a for key, a in sample.items() if key.startswith(_IMAGES)}
    return Observation(images, sample.get("state"), task)
