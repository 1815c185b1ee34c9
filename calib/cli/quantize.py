"""`calib quantize KEY=VALUE…`."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.base.terminal import format_size
from calib.cli.app import run_app
from calib.cli.composition import Request, compose_request
from calib.cli.sweep import Row, SweepTable

if TYPE_CHECKING:
    from calib.quantize.result import Result
    from calib.quantize.settings import QuantizeSettings
    from calib.tracking.runs import Tracker

_FRAMES_FOR_A_TYPE, _FRAMES_FOR_A_BUDGET = 64, 128  # With fewer bits, more rests on the data.
_ASKING_NOTHING = ("", "null", "none", "auto", "false", "[]")


def run_quantize(arguments: Sequence[str]) -> None:
    run_app("quantize", _work, arguments, _meanings)


class PlottedSweep(SweepTable):
    def close(self, rows: list[Row], folder: Path) -> None:
        from calib.quantize.sweep_plot import measures_of, plot_sweep

        if plot_sweep(rows, plot := folder / "size_against_error.png"):
            print(f"\nSize against error: {plot}")
        figures = ("size", "bits_per_weight", *measures_of(rows), "lost", "gained")
        shown = ("job", "overrides", "status", *figures, "result")
        super().close([{key: row.get(key) for key in shown} for row in rows], folder)


def quantize_policy(overrides: Sequence[str], keys: Mapping[str, Any]) -> "Result":
    return _quantize(compose_request("quantize", overrides, keys))


def _work(request: Request) -> Row:
    from calib.quantize.tracking import sweep_figures

    result = _quantize(request)
    files, quality = result.files, result.quality
    row: Row = {"result": str(files.get("policy") or files.get("model") or files["imatrix"])}
    if not quality:
        return row
    figures = sweep_figures(quality) if "policy" in files else quality
    return row | figures | {"size": format_size(quality["bytes"])}


def _quantize(request: Request) -> "Result":
    from calib.quantize.tracking import log_result
    from calib.tracking.runs import Tracker, tracked

    settings = read_settings(request)
    if settings.dry_run:
        return _make(settings, request, Tracker())
    name, group = settings.name or "quantize", request.sweep  # The result then names the run.
    with tracked(
        settings.wandb, name=name, job_type="quantize", group=group, config=request.config
    ) as tracker:
        result = _make(settings, request, tracker)
        tracker.record(partial(log_result, result, settings.wandb.artifact))
    return result


def _make(settings: "QuantizeSettings", request: Request, tracker: "Tracker") -> "Result":
    from calib.cli.quantize_summary import print_language_model, print_plan, print_policy
    from calib.tracking.artifacts import load_set

    in_sweep = request.sweep is not None
    if settings.set and load_set(settings.set, settings.attention).content != "observations":
        from calib.quantize.language.pipeline import quantize

        print_language_model(result := quantize(settings, in_sweep))
        return result

    from calib.quantize.policy import pipeline

    result = pipeline.quantize(settings, request.command("quantize"), in_sweep, tracker.log)
    (print_plan if settings.dry_run else print_policy)(result)
    return result


def read_settings(request: Request) -> "QuantizeSettings":
    from calib.cli.request import dataset_parts, plugin_config
    from calib.quantize.settings import QuantizeSettings

    config = request.config | {g: plugin_config(request, g) for g in ("model", "sampler")}
    if config.get("simulator") is not None:
        config["simulator"] = plugin_config(request, "simulator")
    has_data = config.pop("dataset").get("path") or request.choices["dataset"] != "auto"
    config["sampler"] |= _sampler_defaults(config, request.overrides)
    datasets = dataset_parts(request) if has_data else []
    return QuantizeSettings.parse(
        config | {"datasets": datasets, "typed": _typed(request.overrides)}
    )


def _typed(overrides: Sequence[str]) -> set[str]:
    """The keys that were given a value which asks for something."""
    pairs = (override.lstrip("+").partition("=") for override in overrides)
    return {key for key, _, value in pairs if value.lower() not in _ASKING_NOTHING}


def _sampler_defaults(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, int]:
    is_sized = any(re.match(r"\+*sampler\.(frames|episodes)", item) for item in overrides)
    if is_sized or config["sampler"].get("frames", 0) is not None:
        return {}
    has_budget = any(config.get(key) for key in ("bits", "size", "recipe"))
    return {"frames": _FRAMES_FOR_A_BUDGET if has_budget else _FRAMES_FOR_A_TYPE}


def _meanings(config: Mapping[str, Any], overrides: Sequence[str]) -> dict[str, tuple[Any, str]]:
    """For --help: the sampler's own comments describe a set that is built alone."""
    meanings: dict[str, tuple[Any, str]] = {}
    if defaults := _sampler_defaults(config, overrides):
        meanings["sampler.frames"] = (
            defaults["frames"],
            f"to calibrate on: {_FRAMES_FOR_A_TYPE} for a type, else {_FRAMES_FOR_A_BUDGET}; "
            "unless sampler.episodes or sampler.frames_per_episode is given",
        )
    if "part" in config["sampler"] and config["holdout_frames"] and not config["holdout"]:
        meanings["sampler.part"] = (
            "calibration",
            "the frames avoid the holdout's episodes, a fifth of each task; with holdout_frames=0 "
            "this is all, and can be chosen",
        )
    return meanings
