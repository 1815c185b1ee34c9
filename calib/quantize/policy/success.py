"""A compact policy against its original in a simulator, as `calib evaluate` would play them."""

from collections.abc import Mapping
from contextlib import closing
from typing import Any

from calib.base import registry
from calib.base.runtime import resolve_runtime
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.pipeline import evaluate
from calib.evaluate.results import ClosedEvaluation, Progress
from calib.evaluate.settings import EvaluateSettings
from calib.policy.recognition import open_model
from calib.quantize.policy.inputs import named_model
from calib.quantize.result import Result
from calib.quantize.settings import QuantizeSettings


def require_playable(settings: QuantizeSettings) -> None:
    """Refuse a simulator that does not fit the policy, or cannot start, before any rounding."""
    assert settings.simulator
    simulator = registry.build("simulator", settings.simulator)
    config = named_model(settings)
    model = open_model(config)
    if model.robot_option and model.robots and not config.get(model.robot_option):
        model = open_model(config | {model.robot_option: model.robots[0]})  # The data will choose.
    loop = ClosedLoop(simulator, model, None, resolve_runtime(settings.device, "float32", "auto"))
    with closing(simulator.open(next(iter(loop.protocol["instructions"])))):
        return


def measure_success(
    settings: QuantizeSettings, result: Result, quality: Mapping[str, Any], report: Progress
) -> ClosedEvaluation:
    """Writes the evaluation's own two files beside the report."""
    asked = EvaluateSettings(
        model={"plugin": "auto", "checkpoint": str(result.policy)},
        simulator=settings.simulator,
        device=quality["device"],
        dtype=quality["dtype"],
        name=result.name,
        output_dir=str(result.policy.parent),
        overwrite=True,
    )
    return evaluate(asked, command=quality["command"], report=report)
