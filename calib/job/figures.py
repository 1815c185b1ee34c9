"""What a run shows of a set: figures, tables, pictures, and the set itself."""

import base64
import io
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calib.job.job import Job
from calib.report.set_report import SetReport
from calib.sets.calibration_set import CalibrationSet
from calib.sets.metadata import REPORT, Lengths
from calib.tracking.artifacts import attach
from calib.tracking.runs import Tracker, table

if TYPE_CHECKING:
    from wandb import Run, Table


def log_progress(tracker: Tracker, lengths: Sequence[int], total: int) -> None:
    """`lengths` has the rows of each sample so far."""
    done = {"progress/frames": len(lengths), "progress/share": len(lengths) / total}
    tracker.record(lambda run: run.log(done | _length_figures(lengths)))


def _length_figures(lengths: Sequence[int]) -> dict[str, Any]:
    import wandb

    stats = Lengths.of(lengths)
    histogram = np.histogram(lengths, bins=min(64, stats.max - stats.min + 1))
    figures = stats.as_dict() | {"histogram": wandb.Histogram(np_histogram=histogram)}
    return {f"seq_len/{key}": value for key, value in figures.items()}


def log_result(
    run: "Run", job: Job, samples: CalibrationSet, report: SetReport | None, speed: float | None
) -> None:
    """`speed` is in frames a second. A set that was up to date has neither it nor a `report`."""
    import wandb

    provenance = samples.record.provenance
    coverage = provenance.coverage.as_dict() if provenance.coverage else {}
    figures = {
        "num_frames": len(samples),
        "num_episodes": samples.record.num_episodes,
        "bytes": samples.record.size,
        "warnings": len(provenance.warnings),
        "advice": len(provenance.advice),
        **{f"coverage/{key}": value for key, value in coverage.items() if value is not None},
        **_length_figures(samples.frames["seq_len"].to_pylist()),
        "frames_per_task": table(["dataset", "task", "episodes", "frames"], job.plan.tasks()),
    }
    if speed:
        figures["throughput/frames_per_second"] = speed
    if (page := samples.place.file(REPORT)).is_file():
        figures["report"] = wandb.Html(page.read_text("utf-8"), inject=False)
    run.log(figures | (_report_figures(report) if report else {}))
    assert samples.metadata_path is not None
    attach(run, samples.metadata_path, job.settings.wandb.artifact)


def _report_figures(report: SetReport) -> dict[str, Any]:
    import wandb

    def spreads(signal: str) -> "Table":
        columns = ["dataset", "dimension", "low", "high", "overlap", "coverage"]
        own = (spread for spread in report.spreads if spread.signal == signal)
        return table(columns, map(attrgetter(*columns), own))

    return {
        "composition": table(["segment", "rows"], report.composition.items()),
        "states": spreads("state"),
        "actions": spreads("action"),
        "thumbnails": [
            wandb.Image(Image.open(io.BytesIO(base64.b64decode(image))), caption=task)
            for task, _, _, images in report.thumbnails
            for image in images
        ],
    }
