"""pi0.5's prompt, which spells out the task and the state."""

from calib.files.arrays import Array
from calib.plugins.models.pi0.processor import Pi0Processor, cleaned, prompt_with_state
from calib.processing.robot import padded

STATE_STEP = "pi05_prepare_state_tokenizer_processor_step"


class Pi05Processor(Pi0Processor):
    def prompt(self, task: str, state: Array) -> str:
        if not self.model.files.step(STATE_STEP).get("include_state_in_prompt", True):
            return f"Task: {cleaned(task)};\nAction: "
        spelled = padded(state, self.padded_widths[0]) if self.model.is_of_lerobot_0_4 else state
        return prompt_with_state(task, spelled)
