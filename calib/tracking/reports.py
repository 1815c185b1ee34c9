"""A report in a W&B run: its figures, its tables, its page and its artifact."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calib.report.page import render_page
from calib.report.report import Gallery, Histogram, Report, Table
from calib.tracking.artifacts import attach

if TYPE_CHECKING:
    from wandb import Run

_MOST_BINS = 64


def log_report(run: "Run", report: Report, artifact: str) -> None:
    """`artifact` is the value of `wandb.artifact`."""
    import wandb

    run.name = report.title
    for key, value in report.logged_config.items():
        run.config[key] = value
    values = dict(report.logged)
    if page := report.files.get("report"):
        values["report"] = wandb.Html(page.read_text("utf-8"), inject=False)
    log_values(run, values)
    if report.artifact:
        attach(run, report.artifact, artifact)


def log_values(run: "Run", values: Mapping[str, Any]) -> None:
    """Add a step to the run's charts. Text cannot be charted, so it goes into the summary."""
    texts = {key: value for key, value in values.items() if isinstance(value, str)}
    if charted := {key: _converted(value) for key, value in values.items() if key not in texts}:
        run.log(charted)
    if texts:
        run.summary.update(texts)


def _converted(value: object) -> object:
    import wandb

    match value:
        case Table():
            return wandb.Table(list(value.header or ()), [list(row) for row in value.rows])
        case Histogram(values):
            bins = min(_MOST_BINS, max(values) - min(values) + 1)
            return wandb.Histogram(np_histogram=np.histogram(values, bins))
        case Gallery(pictures):
            return [
                wandb.Image(Image.open(io.BytesIO(base64.b64decode(image))), caption=picture.task)
                for picture in pictures
                for image in picture.images
            ]
        case Path():
            return wandb.Image(str(value))
        case Report():
            return wandb.Html(render_page(value), inject=False)
    return value
