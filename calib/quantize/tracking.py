"""A result's figures, for W&B and for the table of a sweep."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from calib.files.compact import MANIFEST
from calib.quantize.result import Result
from calib.tracking.artifacts import attach
from calib.tracking.runs import table

if TYPE_CHECKING:
    from wandb import Run

_GROUPED = ("yardsticks", "error_by_kind", "error_by_part", "memory_bytes", "latency_seconds")
_LISTED = ("worst_frames", "allocation")


def sweep_figures(quality: Mapping[str, Any]) -> dict[str, Any]:
    """Of a whole policy. The rest is in its report."""
    keys = ("type", "method", "bytes", "bits_per_weight", "relative_action_error", "success_rate")
    figures = {key: quality.get(key) for key in keys}
    if success := quality.get("success"):
        baseline, comparison = success["baseline"] or {}, success["comparison"] or {}
        figures["success_interval"] = success["interval"]
        figures["original_success_rate"] = baseline.get("success_rate")
        figures |= {key: comparison.get(key) for key in ("lost", "gained")}
    return figures


def log_result(result: Result, artifact: str, run: "Run") -> None:
    """`artifact` is the value of `wandb.artifact`."""
    import wandb

    run.name, quality = result.name, result.quality or {}
    if not quality:
        return
    figures = _numbers(quality)
    if "policy" in result.files:
        figures |= _policy_figures(quality)
    else:
        fallbacks = [list(item.values()) for item in quality["fallbacks"]]
        figures["fallbacks"] = table(["tensor", "asked", "got"], fallbacks)
    page = wandb.Html(result.files["report"].read_text("utf-8"), inject=False)
    run.log(figures | {"report": page})
    if "policy" in result.files:
        attach(run, result.policy / MANIFEST, artifact)


def _policy_figures(quality: Mapping[str, Any]) -> dict[str, Any]:
    figures = _numbers(sweep_figures(quality))
    for group in _GROUPED:
        figures |= {f"{group}/{k}": v for k, v in _numbers(quality.get(group) or {}).items()}
    pairs = {
        ("error_by_task", "task", "error"): (quality.get("error_by_task") or {}).items(),
        ("error_by_dimension", "dimension", "error"): zip(
            quality.get("action_names", ()),
            quality.get("action_error_by_dimension") or (),
            strict=True,
        ),
        ("exceptions", "tensor", "treatment"): quality["exceptions"].items(),
    }
    for (key, *columns), found in pairs.items():
        if rows := list(found):
            figures[key] = table(columns, rows)
    for key in _LISTED:
        if records := quality.get(key):
            figures[key] = table(list(records[0]), [list(item.values()) for item in records])
    return figures


def _numbers(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if isinstance(value, int | float)}
