"""The quality report in words, as a page, and as a sweep's plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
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
    return render("quality.html", name=name, quality=quality, measures=MEASURES)


def plot_sweep(rows: Sequence[Mapping[str, Any]], path: Path) -> bool:
    """Draw each measure against the size, with a line per method. False if nothing was measured."""
    from matplotlib.figure import Figure

    measures = [name for name in MEASURES if any(row.get(name) is not None for row in rows)]
    if not measures:
        return False
    figure = Figure((4.2 * len(measures), 3.8), layout="constrained")
    for axes, measure in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True
    ):
        measured = [row for row in rows if row.get(measure) is not None]
        for method in sorted({row["method"] for row in measured}):
            points = sorted(
                (r["bits_per_weight"], r[measure], r["type"])
                for r in measured
                if r["method"] == method
            )
            axes.plot([p[0] for p in points], [p[1] for p in points], "o-", label=method)
            for bits, error, kind in points:
                axes.annotate(kind, (bits, error), (4, 4), textcoords="offset points", fontsize=8)
        is_positive = all(row[measure] > 0 for row in measured)
        axes.set(xlabel="bits per weight", title=measure, yscale="log" if is_positive else "linear")
        axes.margins(0.15)
        axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, dpi=130)
    return True
