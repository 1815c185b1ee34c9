"""`calib quantize KEY=VALUE…`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from calib.base.terminal import format_size, print_table
from calib.cli.app import run_app
from calib.cli.composition import Request
from calib.cli.sweep import Row, SweepTable

if TYPE_CHECKING:
    from wandb import Run

    from calib.quantize.language.pipeline import Result


def run_quantize(arguments: Sequence[str]) -> None:
    run_app("quantize", _work, arguments)


class PlottedSweep(SweepTable):
    def close(self, rows: list[Row], folder: Path) -> None:
        from calib.quantize.language.page import MEASURES, plot_sweep

        if plot_sweep(rows, plot := folder / "size_against_error.png"):
            print(f"\nSize against error: {plot}")
        shown = ("job", "overrides", "status", "size", "bits_per_weight", *MEASURES, "result")
        super().close([{key: row.get(key) for key in shown} for row in rows], folder)


def _work(request: Request) -> Row:
    from calib.quantize.settings import QuantizeSettings

    settings = QuantizeSettings.parse(request.config)

    from calib.quantize.language.pipeline import quantize
    from calib.tracking.runs import tracked

    name, group = settings.name or f"{settings.method}_{settings.type}", request.sweep
    with tracked(
        settings.wandb, name=name, job_type="quantize", group=group, config=request.config
    ) as tracker:
        result = quantize(settings, in_sweep=group is not None)
        _print_summary(result)
        if result.quality:
            tracker.record(partial(_log, result))
    row: Row = {"result": str(result.files.get("model") or result.files["imatrix"])}
    if result.quality:
        row |= {**result.quality, "size": format_size(result.quality["bytes"])}
    return row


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
