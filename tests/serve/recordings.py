"""Recordings, made without a server."""

import numpy as np

from calib.contracts.observation import Observation
from calib.serve.recorder import Recorder


def seen(level, task="wave", cameras=("top",), side=8):
    frames = np.full((1, side, side, 3), level, np.uint8)
    return Observation(dict.fromkeys(cameras, frames), np.array([level, 0.5]), task)


def write_recording(folder, episodes=2, **options):
    recorder = Recorder(folder, 10, "a checkpoint")
    for episode in range(episodes):
        for step in range(3):
            recorder.add("robot", seen(10 * episode + step, **options), np.full((2, 4), step))
        recorder.end("robot")
    recorder.close()
    return folder
