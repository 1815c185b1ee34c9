"""`calib quantize KEY=VALUE…`."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.base.terminal import format_size, print_table
from calib.cli.app import run_app
from calib.cli.composition import Request, compose_request
from calib.cli.sweep import Row, SweepTable

if TYPE_CHECKING:
    from wandb import Run

    from calib.quantize.result import Result
    from calib.quantize.settings import QuantizeSettings

_USUAL_FRAMES = 128


def run_quantize(arguments: Sequence[str]) -> None:
    run_app("quantize", _work, arguments)


class PlottedSweep(SweepTable):
    def close(self, rows: list[Row], folder: Path) -> None:
        from calib.quantize.language.page import MEASURES, plot_sweep

        if plot_sweep(rows, plot := folder / "size_against_error.png"):
            print(f"\nSize against error: {plot}")
        shown = ("job", "overrides", "status", "size", "bits_per_weight", *MEASURES, "result")
        super().close([{key: row.get(key) for key in shown} for row in rows], folder)


def quantize_policy(overrides: Sequence[str], keys: Mapping[str, Any]) -> "Result":
    return _quantize(compose_request("quantize", overrides, keys))


def _work(request: Request) -> Row:
    result = _quantize(request)
    files, quality = result.files, result.quality
    row: Row = {"result": str(files.get("policy") or files.get("model") or files["imatrix"])}
    return row | ({**quality, "size": format_size(quality["bytes"])} if quality else {})


def _quantize(request: Request) -> "Result":
    from calib.tracking.artifacts import load_set
    from calib.tracking.runs import tracked

    settings, group = _read_settings(request), request.sweep
    name = settings.name or f"{settings.method}_{settings.type}"
    with tracked(
        settings.wandb, name=name, job_type="quantize", group=group, config=request.config
    ) as tracker:
        if settings.set and load_set(settings.set, settings.attention).content != "observations":
            from calib.quantize.language import pipeline as language

            result = language.quantize(settings, in_sweep=group is not None)
            _print_summary(result)
        else:
            from calib.quantize.policy import pipeline as policy

            result = policy.quantize(settings, request.command("quantize"), group is not None)
            print(result.quality)
            return result
        if result.quality:
            tracker.record(partial(_log, result))
    return result


def _read_settings(request: Request) -> "QuantizeSettings":
    from calib.cli.request import dataset_parts, plugin_config
    from calib.quantize.settings import QuantizeSettings

    config = request.config | {g: plugin_config(request, g) for g in ("model", "sampler")}
    if config.get("simulator") is not None:
        config["simulator"] = plugin_config(request, "simulator")
    has_data = config.pop("dataset").get("path") or request.choices["dataset"] != "auto"
    is_sized = any(re.match(r"\+*sampler\.(frames|episodes)", item) for item in request.overrides)
    if config["sampler"].get("frames", 0) is None and not is_sized:
        config["sampler"]["frames"] = _USUAL_FRAMES
    return QuantizeSettings.parse(config | {"datasets": dataset_parts(request) if has_data else []})


def _print_summary(result: "Result") -> None:
    from calib.quantize.language.page import MEASURES

    print_table(None, [(f"{kind.capitalize()}:", path) for kind, path in result.files.items()])
    if quality := result.quality:
        layers = (
            f"{quality['layer_bits_per_weight']:.2f} in the layers; {format_size(quality['bytes'])}"
        )
        rows = [("bits_per_weight", f"{quality['bits_per_weight']:.2f}", layers)]
        rows += [(k, f"{quality[k]:.4g}", v) for k, v in MEASURES.items() if quality[k] is not None]
        print_table(None, rows)
        unmeasured = [] if quality["holdout"] else ["Add holdout=SET to measure its quality."]
        print("\n".join([*unmeasured, *quality["deployment"]]))


def _log(result: "Result", run: "Run") -> None:
    import wandb

    from calib.tracking.runs import table

    run.name, quality = result.name, result.quality or {}
    figures = {key: value for key, value in quality.items() if isinstance(value, int | float)}
    fallbacks = [list(item.values()) for item in quality["fallbacks"]]
    page = wandb.Html(result.files["report"].read_text("utf-8"), inject=False)
    run.log({**figures, "fallbacks": table(["tensor", "asked", "got"], fallbacks), "report": page})
