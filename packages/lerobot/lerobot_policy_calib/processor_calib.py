"""LeRobot's processors for an ONNX policy. They only rename and batch, and calib does the rest."""

from typing import Any

from lerobot.processor import (
    AddBatchDimensionProcessorStep,
    PolicyProcessorPipeline,
    RenameObservationsProcessorStep,
    policy_action_to_transition,
    transition_to_policy_action,
)
from lerobot.utils.constants import (
    POLICY_POSTPROCESSOR_DEFAULT_NAME,
    POLICY_PREPROCESSOR_DEFAULT_NAME,
)

from lerobot_policy_calib.configuration_calib import CalibConfig


def make_calib_pre_post_processors_from_pretrained(
    config: CalibConfig, preprocessor_overrides: dict[str, Any] | None = None, **unused: Any
) -> tuple[PolicyProcessorPipeline, PolicyProcessorPipeline]:
    """LeRobot calls this instead of loading the folder's processor files, which are for calib."""
    asked = (preprocessor_overrides or {}).get("rename_observations_processor", {})
    renaming = RenameObservationsProcessorStep(asked.get("rename_map", config.rename_map))
    before = PolicyProcessorPipeline(
        [renaming, AddBatchDimensionProcessorStep()], name=POLICY_PREPROCESSOR_DEFAULT_NAME
    )
    after = PolicyProcessorPipeline(
        [],
        name=POLICY_POSTPROCESSOR_DEFAULT_NAME,
        to_transition=policy_action_to_transition,
        to_output=transition_to_policy_action,
    )
    return before, after
