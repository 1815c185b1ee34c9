"""pi0.5: pi0 with the state in its prompt, and the flow's time in its expert's norms."""

from typing import TYPE_CHECKING

from calib.contracts.tensor_index import Use
from calib.plugins.models.pi0 import Pi0
from calib.plugins.models.pi05.processor import STATE_STEP, Pi05Processor
from calib.processing.robot import Robot

if TYPE_CHECKING:
    from calib.nn.network import Network


class Pi05(Pi0):
    types = ("pi05",)
    prompt_length = 200
    own_steps = (STATE_STEP,)

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.pi05.network import Pi05Network

        return Pi05Network(self, use)

    def _lerobot_processor(self, robot: Robot) -> Pi05Processor:
        return Pi05Processor(robot, self)
