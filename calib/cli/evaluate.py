"""`calib evaluate KEY=VALUE…` and `calib.evaluate_policy`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.cli.checkpoints import local_checkpoint
from calib.cli.composition import Request
from calib.cli.frame import Command
from calib.cli.overrides import key_of
from calib.cli.request import with_plugins
from calib.evaluate.settings import EvaluateSettings
from calib.policy.policy import Policy
from calib.report.report import Report
from calib.tracking.runs import Tracker

if TYPE_CHECKING:
    from calib.evaluate.results import Evaluation

_FIXED_BY_LOADING = ("model", "device", "dtype", "threads", "unpack")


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


def _settings_for(policy: Policy, request: Request) -> EvaluateSettings:
    """The baseline computes as the loaded policy does, so that nothing else sets them apart."""
    origin = policy.loaded_from()
    typed = map(key_of, request.overrides)
    if fixed := [key for key in typed if key.partition(".")[0] in _FIXED_BY_LOADING]:
        raise CalibError(
            f"The policy is loaded already, so {fixed[0]} has no effect. Give it to load_policy."
        )
    runtime = origin.runtime
    how = {"device": runtime.device, "dtype": runtime.dtype, "threads": runtime.threads}
    return _read_settings(request).model_copy(
        update={"model": origin.model, "unpack": origin.unpack, **how}
    )


def _work(
    settings: EvaluateSettings, request: Request, tracker: Tracker, policy: Policy | None = None
) -> tuple["Evaluation[Any, Any]", Report]:
    from calib.evaluate.pipeline import evaluate
    from calib.evaluate.report import evaluation_report

    folder = request.folder_apart(settings.output_dir, ("threads", "batch_size"))
    settings = settings.model_copy(update={"output_dir": folder})
    command = "" if policy else request.command("evaluate")  # No command repeats a change.
    evaluation = evaluate(
        settings, policy=policy, command=command, in_sweep=bool(request.sweep), report=tracker.log
    )
    return evaluation, evaluation_report(evaluation)


COMMAND = Command("evaluate", _read_settings, _work, job_type="evaluate", run_name="evaluation")


def evaluate_policy(
    overrides: Sequence[str], keys: Mapping[str, Any], policy: Policy | None = None
) -> "Evaluation[Any, Any]":
    if isinstance(keys.get("model"), Policy):
        raise CalibError("model= takes a name or keys. Give a loaded policy as policy=.")
    # No file lists the keys of baseline_options, so Hydra must be told to add them.
    keys = {f"++{key}" if key == "baseline_options" else key: value for key, value in keys.items()}
    if policy is None:
        return COMMAND.call(overrides, keys)
    if not isinstance(policy, Policy):
        raise CalibError(
            "policy= takes what calib.load_policy gives. "
            "Give a checkpoint as model={'checkpoint': PATH}."
        )
    read, work = partial(_settings_for, policy), partial(_work, policy=policy)
    return replace(COMMAND, read_settings=read, work=work).call(overrides, keys)
