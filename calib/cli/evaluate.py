"""`calib evaluate KEY=VALUE…`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.base.terminal import format_size, print_table, printable
from calib.cli.app import run_app
from calib.cli.checkpoints import local_checkpoint
from calib.cli.composition import Request, compose_request
from calib.cli.request import plugin_config
from calib.cli.sweep import Row
from calib.evaluate.settings import EvaluateSettings
from calib.tracking.runs import tracked

if TYPE_CHECKING:
    from calib.evaluate.results import Evaluation


def run_evaluate(arguments: Sequence[str]) -> None:
    run_app("evaluate", _work, arguments)


def evaluate_policy(overrides: Sequence[str], keys: Mapping[str, Any]) -> "Evaluation[Any, Any]":
    # No file lists the keys of baseline_options, so Hydra must be told to add them.
    keys = {f"++{key}" if key == "baseline_options" else key: value for key, value in keys.items()}
    return _evaluate(compose_request("evaluate", overrides, keys))


def _work(request: Request) -> Row:
    from calib.evaluate.tracking import headline

    evaluation = _evaluate(request)
    return {**headline(evaluation), "result": str(evaluation.files["report"])}


def _evaluate(request: Request) -> "Evaluation[Any, Any]":
    settings = _read_settings(request)

    from calib.evaluate.pipeline import evaluate
    from calib.evaluate.tracking import log_evaluation

    name, group = settings.name or "evaluation", request.sweep
    config = settings.model_dump(mode="json")
    with tracked(
        settings.wandb, name=name, job_type="evaluate", group=group, config=config
    ) as tracker:
        command = request.command("evaluate")
        evaluation = evaluate(settings, command=command, in_sweep=bool(group), report=tracker.log)
        _print_summary(evaluation)
        tracker.record(partial(log_evaluation, evaluation))
    return evaluation


def _read_settings(request: Request) -> EvaluateSettings:
    config = request.config | {
        g: plugin_config(request, g) for g in ("model", "dataset", "sampler")
    }
    if config.get("simulator") is not None:
        config["simulator"] = plugin_config(request, "simulator")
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


def _print_summary(evaluation: "Evaluation[Any, Any]") -> None:
    from calib.evaluate import tables

    if evaluation.success_rate is None:
        shown = [tables.error_table(evaluation), tables.dimension_table(evaluation)]
    else:
        shown = [tables.success_table(evaluation)]
    print(printable(tables.conditions(evaluation)), end="\n\n")
    for table in (*shown, tables.cost_table(evaluation)):
        print_table(*table)
        print()
    for line in tables.openings(evaluation):
        print(printable(line))
    print()
    if evaluation.comparison:
        print(printable(evaluation.comparison.summary), end="\n\n")
    peak = evaluation.process_peak_bytes
    memory = [("Memory:", f"{format_size(peak)} at most, for the whole process")] if peak else []
    files = [(f"{kind.capitalize()}:", path) for kind, path in evaluation.files.items()]
    print_table(None, [*memory, *files])
