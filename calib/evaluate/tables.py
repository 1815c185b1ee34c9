"""An evaluation in rows and columns, for the terminal and the page alike."""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from calib.base.terminal import format_size
from calib.evaluate.deviation import Distance
from calib.evaluate.results import ClosedEvaluation, Evaluation, OpenEvaluation
from calib.evaluate.success import Rate

_CALIBRATION_EPISODES = {
    "left out": " The episodes that were used for calibration are left out.",
    "included": " Episodes that were used for calibration are not left out.",
}


class Table(NamedTuple):
    header: list[str]
    rows: list[list[str]]


def success_table(evaluation: ClosedEvaluation, other: str = "baseline") -> Table:
    """A row for each task, then one for all. `other` is what the baseline is called."""
    score, change = evaluation.policy.score, evaluation.comparison
    header = ["task", "succeeded", "rate (95%)"]
    rows = [[task, *_rate(rate)] for task, rate in (*score.tasks.items(), ("all", score))]
    if evaluation.baseline and change:
        theirs = evaluation.baseline.score
        header += [other, "rate (95%)", "lost", "gained"]
        changes = [(c.lost, c.gained) for c in change.tasks.values()]
        changes.append((change.lost, change.gained))
        for row, rate, counts in zip(rows, (*theirs.tasks.values(), theirs), changes, strict=True):
            row += [*_rate(rate), *map(str, counts)]
    return Table(header, rows)


def _rate(rate: Rate) -> list[str]:
    low, high = rate.interval
    percent = f"{rate.success_rate:.0%} ({100 * low:.0f}-{100 * high:.0f})"
    return [f"{rate.successes}/{rate.episodes}", percent]


def error_table(evaluation: OpenEvaluation) -> Table:
    """A row for each task, then one for all."""
    score = evaluation.policy.score
    kinds = ["error"] if score.gripper_error is None else ["motion error", "gripper error"]
    header = ["task", "episodes", "frames", *kinds]
    rows = [
        [task, str(error.episodes), str(error.frames), *_errors(error)]
        for task, error in (*score.tasks.items(), ("all", score))
    ]
    if evaluation.baseline:
        theirs = evaluation.baseline.score
        header += [f"baseline's {kind}" for kind in kinds]
        for row, error in zip(rows, (*theirs.tasks.values(), theirs), strict=True):
            row += _errors(error)
    return Table(header, rows)


def _errors(error: Distance) -> list[str]:
    return _figures(
        value for value in (error.action_error, error.gripper_error) if value is not None
    )


def dimension_table(evaluation: OpenEvaluation) -> Table:
    scores = [side.score for side in (evaluation.policy, evaluation.baseline) if side]
    header = ["dimension", *["error", "baseline's error"][: len(scores)], "a constant's error"]
    rows = [
        [dimension.name, *_figures([*(s.by_dimension[column] for s in scores), dimension.spread])]
        for column, dimension in enumerate(scores[0].dimensions)
    ]
    return Table(header, rows)


def _figures(values: Iterable[float]) -> list[str]:
    return [f"{value:#.3g}".rstrip(".") for value in values]


def cost_table(evaluation: Evaluation[Any, Any]) -> Table:
    header = ["", "checkpoint", "computed in", "latency", "weights"]
    header += ["GPU peak"] if evaluation.policy.cost.device_peak_bytes else []
    rows = []
    for role, side in (("policy", evaluation.policy), ("baseline", evaluation.baseline)):
        if side:
            cost, policy = side.cost, side.policy
            sizes = [
                format_size(size) for size in (cost.weight_bytes, cost.device_peak_bytes) if size
            ]
            runtime = f"{policy['dtype']} on {policy['device']}"
            runtime += ", unpacked" if policy["unpacked"] else ""
            rows.append([role, policy["checkpoint"], runtime, f"{cost.latency_ms:,.1f} ms", *sizes])
    return Table(header, rows)


def openings(evaluation: Evaluation[Any, Any]) -> list[str]:
    """How each was opened: its plugin, and the options in which the two differ."""
    sides = {"policy": evaluation.policy, "baseline": evaluation.baseline}
    opened = {role: side.policy for role, side in sides.items() if side}
    every = [policy["options"] for policy in opened.values()]
    lines = []
    for role, policy in opened.items():
        own = ", ".join(
            f"{key}={json.dumps(value)}"
            for key, value in policy["options"].items()
            if value is not None and any(options.get(key) != value for options in every)
        )
        plugin = f"{policy['model']} ({policy['plugin']})"
        lines.append(f"The {role} was opened as {plugin}{f', with {own}' if own else ''}.")
    return lines


def conditions(evaluation: Evaluation[Any, Any]) -> str:
    """What was measured, in a sentence or two."""
    protocol = evaluation.protocol
    if evaluation.success_rate is None:
        return (
            f"Mean absolute error against the actions recorded in {protocol['dataset']}, over "
            f"chunks of {protocol['chunk']}, in the policy's units. An error is no success rate."
            + _CALIBRATION_EPISODES.get(protocol["calibration_episodes"], "")
        )
    first, count = protocol["first_seed"], protocol["episodes"]
    seeds = f"Seed {first}" if count == 1 else f"Seeds {first} to {first + count - 1}"
    blank = " The policy saw blank images." if protocol["blank_images"] else ""
    return (
        f"{seeds} of each task, for at most {protocol['max_steps']} steps, executing "
        f"{protocol['actions_per_chunk']} of each chunk's actions.{blank}"
    )
