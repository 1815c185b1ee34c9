"""pi0.5: pi0 with the state in its prompt, and the flow's time in its expert's norms."""

from typing import TYPE_CHECKING

from calib.contracts.tensor_index import Use
from calib.files.arrays import Array
from calib.plugins.models.pi0 import Pi0
from calib.plugins.models.pi0.processor import Pi0Processor, cleaned, prompt_with_state
from calib.processing.robot import padded

if TYPE_CHECKING:
    from calib.nn.network import Network

_STATE_STEP = "pi05_prepare_state_tokenizer_processor_step"


class Pi05Processor(Pi0Processor):
    def prompt(self, task: str, state: Array) -> str:
        if not self.model.files.step(_STATE_STEP).get("include_state_in_prompt", True):
            return f"Task: {cleaned(task)};\nAction: "
        spelled = padded(state, self.padded_widths[0]) if self.model.is_of_lerobot_0_4 else state
        return prompt_with_state(task, spelled)


class Pi05(Pi0):
    types = ("pi05",)
    prompt_length = 200
    own_steps = (_STATE_STEP,)
    lerobot_processor = Pi05Processor

    def build(self, use: Use) -> "Network":
        from calib.plugins.models.pi05.network import Pi05Network

        return Pi05Network(self, use)
