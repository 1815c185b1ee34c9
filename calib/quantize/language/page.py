"""The quality report in words, and as a page."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from calib.contracts.sample import Sample
from calib.report.pages import render

MEASURES = {
    "action_error": "mean absolute action error, in the dataset's units",
    "value_error": "mean absolute value error, in seconds",
    "kl": "KL at the positions that predict the answer, in nats",
    "hidden_error": "relative error of the states that the answer is read from",
    "signal_error": "relative error of their part that depends on the frame; 1 means it is lost",
}


def deployment_needs(sample: Sample) -> list[str]:
    needs = [
        "The file holds only the language model. Deployment also needs the checkpoint's vision "
        "tower, its projectors and any action or value head, and a runtime that takes embeddings."
    ]
    allowed = sample["attention_allowed"]
    if not np.array_equal(allowed, np.tri(len(allowed), dtype=bool)):
        needs.append(
            "This model's attention is not causal. A runtime that cannot apply its mask gives "
            "other actions without any error."
        )
    return needs


def render_quality(name: str, quality: Mapping[str, Any]) -> str:
    return render("quality_language.html", name=name, quality=quality, measures=MEASURES)
