"""pi0.5's prompt, which spells out the task and the state."""

import numpy as np

from calib.files.arrays import Array
from calib.plugins.models.pi0.processor import Pi0Processor
from calib.processing.robot import padded

_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


class Pi05Processor(Pi0Processor):
    def prompt(self, task: str, state: Array) -> str:
        spelled = padded(state, self.padded_widths[0]) if self.model.is_of_lerobot_0_4 else state
        bins = " ".join(map(str, np.digitize(spelled, _BIN_EDGES) - 1))
        task = task.strip().replace("_", " ").replace("\n", " ")
        return f"Task: {task}, State: {bins};\nAction: "
