"""`calib evaluate KEY=VALUE…` and `calib.evaluate_policy`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.cli.checkpoints import local_checkpoint
from calib.cli.composition import Request
from calib.cli.frame import Command
from calib.cli.request import with_plugins
from calib.evaluate.settings import EvaluateSettings
from calib.report.report import Report
from calib.tracking.runs import Tracker

if TYPE_CHECKING:
    from calib.evaluate.results import Evaluation


def _read_settings(request: Request) -> EvaluateSettings:
    config = with_plugins(request, "model", "dataset", "sampler")
    if config["dataset"]["plugin"] == "mixture":
        raise CalibError(
            "A policy is evaluated on one dataset at a time, each in its own units. "
            "Sweep over them: -m dataset.path=A,B."
        )
    if request.choices["dataset"] == "auto" and config["dataset"]["path"] is None:
        config["dataset"] = None
    if isinstance(config["baseline"], str):
        config["baseline"] = local_checkpoint(config["baseline"])
    return EvaluateSettings.parse(config)


def _work(
    settings: EvaluateSettings, request: Request, tracker: Tracker
) -> tuple["Evaluation[Any, Any]", Report]:
    from calib.evaluate.pipeline import evaluate
    from calib.evaluate.report import evaluation_report

    command, in_sweep = request.command("evaluate"), bool(request.sweep)
    evaluation = evaluate(settings, command=command, in_sweep=in_sweep, report=tracker.log)
    return evaluation, evaluation_report(evaluation)


COMMAND = Command("evaluate", _read_settings, _work, job_type="evaluate", run_name="evaluation")


def evaluate_policy(overrides: Sequence[str], keys: Mapping[str, Any]) -> "Evaluation[Any, Any]":
    # No file lists the keys of baseline_options, so Hydra must be told to add them.
    keys = {f"++{key}" if key == "baseline_options" else key: value for key, value in keys.items()}
    return COMMAND.call(overrides, keys)
