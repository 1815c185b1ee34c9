"""The figures that W&B charts while a set is being built."""

from collections.abc import Sequence
from typing import Any

from calib.report.report import Histogram
from calib.sets.metadata import Lengths
from calib.tracking.reports import log_values
from calib.tracking.runs import Tracker


def log_progress(tracker: Tracker, lengths: Sequence[int], total: int) -> None:
    """`lengths` holds the number of tokens of each sample so far."""
    done = {"progress/frames": len(lengths), "progress/share": len(lengths) / total}
    tracker.record(lambda run: log_values(run, done | length_figures(lengths)))


def length_figures(lengths: Sequence[int]) -> dict[str, Any]:
    figures = Lengths.of(lengths).as_dict() | {"histogram": Histogram(lengths)}
    return {f"seq_len/{key}": value for key, value in figures.items()}
