"""`calib quantize KEY=VALUE…`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from omegaconf import DictConfig

from calib.base.terminal import format_size, print_table
from calib.cli.composition import plain, run_app
from calib.cli.sweep import Row, SweepResults, close_sweep, run_job, sweep_name

if TYPE_CHECKING:
    from wandb import Run

    from calib.quantize.pipeline import Result


def run_quantize(arguments: Sequence[str]) -> None:
    run_app("quantize", _job, arguments)
    if (rows := SweepResults.rows()) and SweepResults.folder:
        from calib.quantize.page import MEASURES, plot_sweep

        plot = SweepResults.folder / "size_against_error.png"
        if plot_sweep(rows, plot):
            print(f"\nSize against error: {plot}")
        measured = (name for name in MEASURES if any(row.get(name) is not None for row in rows))
        close_sweep(rows, ("size", "bits_per_weight", *measured))


def _job(config: DictConfig) -> None:
    run_job(partial(_work, config))


def _work(config: DictConfig) -> Row:
    from calib.quantize.settings import QuantizeSettings

    values = plain(config)
    settings = QuantizeSettings.parse(values)

    from calib.quantize.pipeline import quantize
    from calib.tracking.runs import track

    result = quantize(settings, in_sweep=sweep_name() is not None)
    _print_summary(result)
    row: Row = {"result": str(result.files.get("model") or result.files["imatrix"])}
    if result.quality:
        fill, group = partial(_log, result), sweep_name()
        where = track(
            settings.wandb, fill, name=result.name, job_type="quantize", group=group, config=values
        )
        print("W&B:", where)
        row |= {**result.quality, "size": format_size(result.quality["bytes"])}
    return row


def _print_summary(result: "Result") -> None:
    from calib.quantize.page import MEASURES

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

    quality = result.quality or {}
    figures = {key: value for key, value in quality.items() if isinstance(value, int | float)}
    fallbacks = [list(item.values()) for item in quality["fallbacks"]]
    page = wandb.Html(result.files["report"].read_text("utf-8"), inject=False)
    run.log({**figures, "fallbacks": table(["tensor", "asked", "got"], fallbacks), "report": page})
