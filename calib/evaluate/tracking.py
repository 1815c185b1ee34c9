"""An evaluation's figures, for W&B and for the table of a sweep."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from calib.evaluate.results import Evaluation
from calib.tracking.runs import table

if TYPE_CHECKING:
    from wandb import Run, Table

_HEADLINE = (
    *("success_rate", "episodes", "action_error", "gripper_error"),
    *("lost", "gained", "relative_action_error", "verdict", "latency_ms"),
)


def headline(evaluation: Evaluation[Any, Any]) -> dict[str, Any]:
    document = evaluation.document()
    figures = (document["comparison"] or {}) | document
    return {key: figures[key] for key in _HEADLINE if figures.get(key) is not None}


def log_evaluation(evaluation: Evaluation[Any, Any], run: "Run") -> None:
    import wandb

    document = evaluation.document()
    baseline, comparison = document["baseline"] or {}, document["comparison"] or {}
    run.name = evaluation.name
    run.config["protocol"], run.config["policy"] = evaluation.protocol, evaluation.policy.policy
    tasks = [
        {"task": task}
        | _figures(figures)
        | _figures(baseline.get("tasks", {}).get(task, {}), "baseline_")
        | comparison.get("tasks", {}).get(task, {})
        for task, figures in document["tasks"].items()
    ]
    details = "dimensions" if evaluation.success_rate is None else "outcomes"
    page = wandb.Html(evaluation.files["report"].read_text("utf-8"), inject=False)
    figures = _figures(document) | _figures(baseline, "baseline/")
    figures |= _figures(comparison, "comparison/")
    run.log({**figures, "tasks": _table(tasks), details: _table(document[details]), "report": page})
    if comparison:
        run.summary.update({f"comparison/{key}": comparison[key] for key in ("verdict", "summary")})


def _figures(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    figures = {key: value for key, value in values.items() if isinstance(value, int | float)}
    if values.get("interval"):
        figures["interval_low"], figures["interval_high"] = values["interval"]
    return {prefix + key: value for key, value in figures.items()}


def _table(records: Iterable[Mapping[str, Any]]) -> "Table":
    rows = list(records)
    return table(list(rows[0]), [list(row.values()) for row in rows])
