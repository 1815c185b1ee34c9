"""The report of an evaluation."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from calib.base.terminal import format_size
from calib.evaluate.deviation import ActionErrors
from calib.evaluate.results import ClosedEvaluation, Evaluation, Measured, OpenEvaluation
from calib.report.report import (
    Bar,
    Block,
    Code,
    Details,
    Drawing,
    Note,
    Report,
    Table,
    Tile,
    Verdict,
    numbers,
)

_CALIBRATION_EPISODES = {
    "left out": " The episodes that were used for calibration are left out.",
    "included": " Episodes that were used for calibration are not left out.",
}
_IN_A_SWEEP = (
    *("success_rate", "episodes", "action_error", "gripper_error"),
    *("lost", "gained", "relative_action_error", "verdict", "latency_ms"),
)


def evaluation_report(evaluation: Evaluation[Any, Any]) -> Report:
    report = Report(evaluation.name, conditions(evaluation), verdicts=verdict_of(evaluation))
    report.warnings, report.files = evaluation.warnings, evaluation.files
    if evaluation.success_rate is None:
        _add_errors(report, evaluation)
    else:
        _add_success(report, evaluation)
    _add_costs(report, evaluation)
    _add_method(report, evaluation)
    _add_figures(report, evaluation)
    return report


def conditions(evaluation: Evaluation[Any, Any]) -> str:
    """What was measured, in a sentence or two."""
    protocol = evaluation.protocol
    if evaluation.success_rate is None:
        return (
            f"Mean absolute error against the actions recorded in {protocol['dataset']}, over "
            f"chunks of {protocol['chunk']}, in the policy's units. It is not a success rate."
            + _CALIBRATION_EPISODES.get(protocol["calibration_episodes"], "")
        )
    first, count = protocol["first_seed"], protocol["episodes"]
    seeds = f"Seed {first}" if count == 1 else f"Seeds {first} to {first + count - 1}"
    blank = " The policy saw blank images." if protocol["blank_images"] else ""
    return (
        f"{seeds} of each task, for at most {protocol['max_steps']} steps, executing "
        f"{protocol['actions_per_chunk']} of each chunk's actions.{blank}"
    )


def verdict_of(evaluation: Evaluation[Any, Any]) -> list[Verdict]:
    change = evaluation.comparison
    return [Verdict(change.summary, change.verdict in ("better", "no_worse"))] if change else []


def success_by_task(evaluation: ClosedEvaluation, other: str = "baseline") -> list[Block]:
    """A table with a row for each task and one for all. `other` is what the baseline is called."""
    score, change = evaluation.policy.score, evaluation.comparison
    rows = [[task] for task in (*score.tasks, "all")]
    drawn: list[list[Bar]] = [[] for _ in rows]
    for role, side in _sides(evaluation).items():
        rates = (*side.score.tasks.values(), side.score)
        for row, own, rate in zip(rows, drawn, rates, strict=True):
            low, high = rate.interval
            percent = f"{rate.success_rate:.0%} ({100 * low:.0f}-{100 * high:.0f})"
            row += [f"{rate.successes}/{rate.episodes}", percent]
            own.append(Bar(rate.success_rate, rate.interval, role))
    header = ["task", "succeeded", "rate (95%)"]
    legend = "A bar is the success rate, from 0 to 100%. The thin line is its 95% interval."
    if change:
        header += [other, "its rate (95%)", "lost", "gained"]
        legend += f" The {other} is in grey."
        counts = [(pairs.lost, pairs.gained) for pairs in change.tasks.values()]
        for row, pair in zip(rows, (*counts, (change.lost, change.gained)), strict=True):
            row += map(str, pair)
    return [Table(header, rows, drawn), Note(legend)]


def _sides(evaluation: Evaluation[Any, Any]) -> dict[str, Measured[Any]]:
    sides = {"policy": evaluation.policy, "baseline": evaluation.baseline}
    return {role: side for role, side in sides.items() if side}


def _add_success(report: Report, evaluation: ClosedEvaluation) -> None:
    for label, side in zip(("success", "baseline"), _sides(evaluation).values(), strict=False):
        counted = f"{label}: {side.score.successes} of {side.score.episodes}"
        report.tiles.append(Tile(f"{side.score.success_rate:.0%}", counted))
    if change := evaluation.comparison:
        report.tiles.append(Tile(f"{change.lost} / {change.gained}", "episodes lost / gained"))
    report.add("Success by task", *success_by_task(evaluation), printed=True)
    if episodes := evaluation.filmed_episodes:
        values = {"episodes": episodes, "has_baseline": bool(evaluation.baseline)}
        report.add("Episodes, failures first", Drawing("films.html", values))


def _add_errors(report: Report, evaluation: OpenEvaluation) -> None:
    scores = [side.score for side in _sides(evaluation).values()]
    score, owners = scores[0], ("", "baseline's ")[: len(scores)]
    kinds = ["error"] if score.gripper_error is None else ["motion error", "gripper error"]
    others = [f"baseline: {error}" for side in scores[1:] for error in _errors(side)]
    report.tiles += map(Tile, _errors(score), kinds, others or [""] * len(kinds))
    report.tiles.append(Tile(str(score.frames), f"frames of {score.episodes} episodes"))

    tasks = [*score.tasks.items(), ("all", score)]
    rows = [[task, error.episodes, error.frames] for task, error in tasks]
    for side in scores:
        for row, error in zip(rows, (*side.tasks.values(), side), strict=True):
            row += _errors(error)
    header = ["task", "episodes", "frames", *(owner + kind for owner in owners for kind in kinds)]
    drawn = _paired_bars([[e.action_error for e in (*s.tasks.values(), s)] for s in scores])
    grey = " The baseline's bar is grey." if scores[1:] else ""
    legend = f"A bar is the {kinds[0]}.{grey}"
    report.add("Error by task", Table(header, rows, drawn), Note(legend), printed=True)

    header = ["dimension", *(f"{owner}error" for owner in owners), "a constant's error"]
    rows = [
        [dimension.name, *_rounded([*(s.by_dimension[column] for s in scores), dimension.spread])]
        for column, dimension in enumerate(score.dimensions)
    ]
    note = Note(
        "The constant is the median of the recorded values. A policy that follows the recordings "
        f"beats it.{grey}"
    )
    table = Table(header, rows, _paired_bars([side.by_dimension for side in scores]))
    report.add("Error by dimension", note, table, printed=True)


def _paired_bars(sides: Sequence[Sequence[float]]) -> list[list[Bar]]:
    """For each row, the policy's bar and any baseline's, all on one scale."""
    longest, roles = max(map(max, sides)) or 1, ("policy", "baseline")
    return [
        [Bar(error / longest, role=role) for error, role in zip(row, roles, strict=False)]
        for row in zip(*sides, strict=True)
    ]


def _errors(error: ActionErrors) -> list[str]:
    return _rounded([error.action_error, error.gripper_error])


def _rounded(values: Iterable[float | None]) -> list[str]:
    return [f"{value:#.3g}".rstrip(".") for value in values if value is not None]


def _add_costs(report: Report, evaluation: Evaluation[Any, Any]) -> None:
    cost, peak, rows = evaluation.policy.cost, evaluation.process_peak_bytes, []
    report.tiles.append(Tile(f"{cost.latency_ms:,.0f} ms", "for a chunk"))
    report.tiles.append(Tile(format_size(cost.weight_bytes), "of weights in memory"))
    header = ["", "checkpoint", "computed in", "latency", "weights"]
    header += ["GPU peak"] if cost.device_peak_bytes else []
    for role, side in _sides(evaluation).items():
        cost, policy = side.cost, side.policy
        sizes = [format_size(size) for size in (cost.weight_bytes, cost.device_peak_bytes) if size]
        # An ONNX policy's graphs have types of their own.
        computed_in = policy["dtype"] if policy["engine"] == "PyTorch" else policy["engine"]
        runtime = f"{computed_in} on {policy['device']}"
        runtime += ", unpacked" if policy["unpacked"] else ""
        where = policy["checkpoint"] + (", as held in Python" if "in_memory" in policy else "")
        rows.append([role, where, runtime, f"{cost.latency_ms:,.1f} ms", *sizes])
    report.add(
        "Latency and memory",
        Table(header, rows, text_columns=3),
        Note("Latency is the median time from one observation to its chunk, outside any batch."),
        f"The whole process took at most {format_size(peak)}." if peak else None,
        printed=True,
    )


def _add_method(report: Report, evaluation: Evaluation[Any, Any]) -> None:
    """Say with which plugin each side was opened, and in which options the two differ."""
    opened, lines = {role: side.policy for role, side in _sides(evaluation).items()}, []
    for role, policy in opened.items():
        own = ", ".join(
            f"{key}={json.dumps(value)}"
            for key, value in policy["options"].items()
            if value is not None and any(p["options"].get(key) != value for p in opened.values())
        )
        plugin = f"{policy['model']} ({policy['plugin']})"
        lines.append(f"The {role} was opened as {plugin}{f', with {own}' if own else ''}.")
        if "in_memory" in policy:
            lines.append("It was played as it stood in Python, with any changes made to it there.")
    report.add("How it was measured", *lines, printed=True)
    record = opened | {"protocol": evaluation.protocol}
    text = yaml.safe_dump(record, sort_keys=False, allow_unicode=True, default_flow_style=None)
    command = Code(evaluation.command) if evaluation.command else None
    report.add("", command, Details("Everything that decides the result", text))


def _add_figures(report: Report, evaluation: Evaluation[Any, Any]) -> None:
    """Add what W&B and the table of a sweep take from `<name>_evaluation.json`."""
    document = evaluation.document()
    baseline, comparison = document["baseline"] or {}, document["comparison"] or {}
    tasks = [
        {"task": task}
        | _figures(figures)
        | _figures(baseline.get("tasks", {}).get(task, {}), "baseline_")
        | comparison.get("tasks", {}).get(task, {})
        for task, figures in document["tasks"].items()
    ]
    details = "dimensions" if evaluation.success_rate is None else "outcomes"
    report.logged = {
        **_figures(document),
        **_figures(baseline, "baseline/"),
        **_figures(comparison, "comparison/"),
        **{f"comparison/{key}": comparison[key] for key in ("verdict", "summary") if comparison},
        "tasks": Table.of(tasks),
        details: Table.of(document[details]),
    }
    report.logged_config = {"protocol": evaluation.protocol, "policy": evaluation.policy.policy}
    known = comparison | document
    report.row = {key: known[key] for key in _IN_A_SWEEP if known.get(key) is not None}
    report.row["result"] = str(evaluation.files.get("report"))


def _figures(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    ends = zip(("interval_low", "interval_high"), values.get("interval") or (), strict=False)
    return numbers({**values, **dict(ends)}, prefix)
