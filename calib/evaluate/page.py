"""The page of an evaluation."""

from typing import Any

import yaml

from calib.evaluate import tables
from calib.evaluate.results import Evaluation
from calib.report.pages import render


def render_page(evaluation: Evaluation[Any, Any]) -> str:
    sides = {"policy": evaluation.policy, "baseline": evaluation.baseline}
    record = {role: side.policy for role, side in sides.items() if side}
    record["protocol"] = evaluation.protocol
    return render(
        "evaluation_open.html" if evaluation.success_rate is None else "evaluation_closed.html",
        name=evaluation.name,
        evaluation=evaluation,
        tables=tables,
        record=yaml.safe_dump(record, sort_keys=False, allow_unicode=True, default_flow_style=None),
    )
