"""What a run shows of a set: figures, tables, pictures, and the set itself."""

import base64
import io
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.job.runner import Outcome
from calib.report.set_report import SetReport
from calib.sets.calibration_set import CalibrationSet
from calib.sets.metadata import REPORT
from calib.tracking.artifacts import log_set
from calib.tracking.runs import table

if TYPE_CHECKING:
    from wandb import Run


def log_outcome(outcome: Outcome, samples: CalibrationSet, run: "Run") -> None:
    import wandb

    metadata, lengths = samples.metadata, samples.frames["seq_len"].to_numpy()
    histogram = np.histogram(lengths, bins=min(64, int(np.ptp(lengths)) + 1))
    tasks = outcome.job.plan.tasks()
    figures = {
        "num_frames": len(samples),
        "num_episodes": metadata["num_episodes"],
        "bytes": sum(file["size"] for file in metadata["files"].values()),
        "warnings": len(samples.provenance["warnings"]),
        **{f"seq_len/{key}": value for key, value in metadata["sequence_length_stats"].items()},
        "seq_len/histogram": wandb.Histogram(np_histogram=histogram),
        "frames_per_task": table(["dataset", "task", "episodes", "frames"], tasks),
    }
    if outcome.made:
        figures["throughput/frames_per_second"] = outcome.made / outcome.seconds
    if (page := samples.place.file(REPORT)).is_file():
        figures["report"] = wandb.Html(page.read_text("utf-8"), inject=False)
    run.log(figures | (_report_figures(outcome.report) if outcome.report else {}))
    if (how := outcome.job.settings.wandb.artifact) != "none":
        try:
            address = log_set(run, samples, how)
            if not run.offline:
                print(f"Artifact: wandb://{address}")
        except CalibError as error:
            log.warning("%s", error)


def _report_figures(report: SetReport) -> dict[str, Any]:
    import wandb

    spreads = [(s.dataset, s.dimension, s.low, s.high, s.overlap) for s in report.actions]
    return {
        "composition": table(["segment", "rows"], report.composition.items()),
        "actions": table(["dataset", "dimension", "low", "high", "overlap"], spreads),
        "thumbnails": [
            wandb.Image(Image.open(io.BytesIO(base64.b64decode(image))), caption=task)
            for task, _, images in report.thumbnails
            for image in images
        ],
    }
