"""vla.cpp's library, for a SmolVLA. It neither tokenizes nor resizes, so calib's processor does."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import vla_cpp

from benchmarks.peers.worker import Loaded
from calib.contracts.observation import Observation
from calib.files.arrays import Array
from calib.policy.recognition import open_model
from calib.processing.robot import padded


def load(checkpoint: Path, file: Path, threads: int) -> Loaded:
    os.environ["VLA_N_THREADS"] = str(threads)
    processor = open_model({"plugin": "auto", "checkpoint": str(checkpoint)}).deployed_processor()
    model = vla_cpp.load(str(file))

    def act(images: dict[str, Array], state: Array, task: str, noise: Array) -> Any:
        arrays = processor.inputs(Observation(images, state, task), noise).arrays()
        pictures = np.ascontiguousarray((arrays["pixels"].transpose(0, 2, 3, 1) + 1) / 2)
        state = padded(state, model.config.max_state_dim).astype(np.float32)
        chunk = model.predict(
            list(pictures), arrays["input_ids"], state, noise, vla_cpp.PIXEL_F32_RGB_01
        )
        return chunk[:, : processor.action_width]

    return act, "libvla"  # The library does not tell its version.
