"""Made-up observations that fit a policy, for tracing its stages and for checking the graphs."""

import numpy as np

from calib.base.notices import recording
from calib.contracts.observation import Observation
from calib.contracts.processor import Processor, Size
from calib.contracts.sample import Inputs


def made_up_inputs(processor: Processor, size: Size, task: str, frames: int) -> Inputs:
    """`frames` is the length of the history, for a policy that takes one of any length."""
    random, offsets = np.random.default_rng(0), processor.frame_offsets
    history = frames if processor.takes_history and len(offsets) == 1 else len(offsets)
    shape = (history, *size, 3)
    images = {name: random.integers(0, 256, shape, np.uint8) for name in processor.present_cameras}
    state = random.uniform(-1, 1, processor.state_width) if processor.state_width else None
    noise = random.standard_normal(processor.noise_shape) if processor.noise_shape else None
    with recording(quiet=True):  # The processor would warn that this is not its training data.
        return processor.inputs(Observation(images, state, task), noise)
