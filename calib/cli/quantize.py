"""`calib quantize KEY=VALUE…` and `calib.quantize_policy`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.cli.composition import Request, compose_request
from calib.cli.frame import Command
from calib.cli.sweep import Row, SweepTable
from calib.quantize.result import Result
from calib.quantize.sweep_plot import COSTS, measures_of, plot_sweep
from calib.report.report import Report, Table
from calib.tracking.runs import Tracker

if TYPE_CHECKING:
    from calib.quantize.settings import QuantizeSettings

_FRAMES_FOR_A_TYPE, _FRAMES_FOR_A_BUDGET = 64, 128  # With fewer bits, more rests on the data.
_ASKING_NOTHING = ("", "null", "none", "auto", "false", "[]")
_BESIDE_THE_POLICY = {
    *("simulator", "target", "holdout", "holdout_frames", "threads", "dtype", "experiment")
}
"""Keys that can change a job's report or its other files, and leave its policy's hash the same."""


class PlottedSweep(SweepTable):
    def report(self, rows: list[Row], folder: Path) -> Report:
        report, plots = super().report(rows, folder), {}
        for name, cost in COSTS.items():
            if plot_sweep(rows, plot := folder / f"{name}_against_error.png", cost):
                plots[f"{name} against error"] = plot
        report.files = plots
        if any(row["status"] == "ok" for row in rows):
            pictures = {name.replace(" ", "_"): plot for name, plot in plots.items()}
            report.title = f"Sweep {folder.name}"
            report.logged = {"comparison": Table.of(self.shown(rows)), **pictures}
        return report

    def shown(self, rows: list[Row]) -> list[Row]:
        figures = ("size", "bits_per_weight", "latency_ms", *measures_of(rows), "lost", "gained")
        columns = ("job", "overrides", "status", *figures, "result")
        return [{key: row.get(key) for key in columns} for row in rows]


def _work(
    settings: "QuantizeSettings", request: Request, tracker: Tracker
) -> tuple[Result, Report]:
    from calib.tracking.artifacts import load_set

    in_sweep = request.sweep is not None
    if settings.set and load_set(settings.set, settings.attention).content != "observations":
        from calib.quantize.language.pipeline import quantize
        from calib.quantize.language.report import language_model_report

        result = quantize(settings, in_sweep)
        return result, language_model_report(result)

    from calib.quantize.policy import pipeline
    from calib.quantize.policy.report import dry_run_report, policy_report

    unhashed = _BESIDE_THE_POLICY | ({"dataset", "sampler"} if settings.set else set())
    folder = request.folder_apart(settings.output_dir, unhashed)
    settings = settings.model_copy(update={"output_dir": folder})
    result = pipeline.quantize(settings, request.command("quantize"), in_sweep, tracker.log)
    return result, dry_run_report(result) if settings.dry_run else policy_report(result)


def read_settings(request: Request, method: object = None) -> "QuantizeSettings":
    from calib.cli.request import dataset_parts, plugin_config, with_plugins
    from calib.quantize.settings import QuantizeSettings

    config = with_plugins(request, "model", "sampler")
    if isinstance(config["method"], dict):  # A user's own YAML file may give just a name.
        config["method"] = plugin_config(request, "method")
    has_data = config.pop("dataset").get("path") or request.choices["dataset"] != "auto"
    config["sampler"] |= _sampler_defaults(config, request.overrides)
    datasets = dataset_parts(request) if has_data else []
    return QuantizeSettings.parse(
        config | {"datasets": datasets, "typed": _typed(request.overrides), "method_object": method}
    )


def _typed(overrides: Sequence[str]) -> set[str]:
    """The keys that the user typed, but for those set to a value such as null or auto."""
    pairs = (override.lstrip("+").partition("=") for override in overrides)
    return {key for key, _, value in pairs if value.lower() not in _ASKING_NOTHING}


def _sampler_defaults(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, int]:
    is_sized = any(re.match(r"\+*sampler\.(frames|episodes)", item) for item in overrides)
    if is_sized or config["sampler"].get("frames", 0) is not None:
        return {}
    has_budget = any(config.get(key) for key in ("bits", "size", "recipe"))
    return {"frames": _FRAMES_FOR_A_BUDGET if has_budget else _FRAMES_FOR_A_TYPE}


def _meanings(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """Correct --help where quantizing uses a sampler's key otherwise than building a set does."""
    meanings: dict[str, tuple[Any, str]] = {}
    if defaults := _sampler_defaults(config, overrides):
        meanings["sampler.frames"] = (
            defaults["frames"],
            f"how many to calibrate on: {_FRAMES_FOR_A_TYPE} for a type and {_FRAMES_FOR_A_BUDGET} "
            "for a budget, unless you give sampler.episodes or sampler.frames_per_episode",
        )
    if "part" in config["sampler"] and config["holdout_frames"] and not config["holdout"]:
        meanings["sampler.part"] = (
            "calibration",
            "the frames avoid the holdout's episodes, a fifth of each task; with holdout_frames=0 "
            "this is all, and can be chosen",
        )
    return meanings


COMMAND = Command(
    "quantize",
    read_settings,
    _work,
    job_type="quantize",
    run_name="quantize",
    run_config=lambda settings, request: request.config,
    meanings=_meanings,
)


def quantize_policy(overrides: Sequence[str], keys: Mapping[str, Any]) -> Result:
    method = keys.get("method")
    if method is None or isinstance(method, str | Mapping):
        return COMMAND.call(overrides, keys)

    from calib.quantize.rounder import name_of

    others = {key: value for key, value in keys.items() if key != "method"}
    request, name = compose_request(COMMAND.config_name, overrides, others), name_of(method)
    if request.choices["method"] != "auto":
        raise CalibError("The method is given both by its name and as an object. Give only one.")
    # The recorded command names it too, so that it cannot be rerun with another method unnoticed.
    request = replace(
        request,
        config=request.config | {"method": {"plugin": name}},
        overrides=[*request.overrides, f"method={name}"],
    )
    return replace(COMMAND, read_settings=partial(read_settings, method=method)).run(request)[0]
