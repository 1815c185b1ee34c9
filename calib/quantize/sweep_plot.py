"""The plot that ends a sweep: size against each error, and against success."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.files.publishing import written_whole
from calib.quantize.language.report import MEASURES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = Mapping[str, Any]

_SETS_THE_SIZE = re.compile(r"(^| )\+*(type|bits|size|recipe)=\S+")


def sweep_figures(quality: Mapping[str, Any]) -> dict[str, Any]:
    """The figures of a whole policy that a sweep tabulates and plots."""
    keys = ("type", "method", "bytes", "bits_per_weight", "relative_action_error", "success_rate")
    figures = {key: quality.get(key) for key in keys}
    if success := quality.get("success"):
        baseline, comparison = success["baseline"] or {}, success["comparison"] or {}
        figures["success_interval"] = success["interval"]
        figures["original_success_rate"] = baseline.get("success_rate")
        figures |= {key: comparison.get(key) for key in ("lost", "gained")}
    return figures


def measures_of(rows: Sequence[Row]) -> list[str]:
    """The names of the errors and rates that at least one job measured."""
    is_whole = any("relative_action_error" in row for row in rows)
    known = ("relative_action_error", "success_rate") if is_whole else MEASURES
    return [name for name in known if any(row.get(name) is not None for row in rows)]


def plot_sweep(rows: Sequence[Row], path: Path) -> bool:
    """A line joins the jobs that differ only in size. Returns whether anything was plotted."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    if not (measures := measures_of(rows)):
        return False
    figure = Figure((max(6, 4.6 * len(measures)), 4), layout="constrained")
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    for axes, measure in zip(panels, measures, strict=True):
        measured = [row for row in rows if row.get(measure) is not None]
        _draw(axes, measured, measure)
        if measure != "success_rate" or len(measures) == 1:  # Rates lie too close for names.
            _name_points(axes, measured, measure)
    with rc_context({"text.parse_math": False}):  # The labels are the user's words.
        panels[-1].legend(fontsize=8)
    with written_whole(path) as draft:
        figure.savefig(draft, format="png", dpi=130)
    return True


def _name_points(axes: "Axes", rows: Sequence[Row], measure: str) -> None:
    for row in rows:
        text = row["type"] or f"{row['bits_per_weight']:.1f} bits"
        point = row["bytes"] / 10**6, row[measure]
        axes.annotate(text, point, (4, 4), textcoords="offset points", fontsize=8)


def _draw(axes: "Axes", rows: Sequence[Row], measure: str) -> None:
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["bytes"]):
        others = _SETS_THE_SIZE.sub("", row["overrides"]).strip()
        lines[others or f"method={row['method']}"].append(row)
    for label, own in sorted(lines.items()):
        sizes, values = [row["bytes"] / 10**6 for row in own], [row[measure] for row in own]
        (line,) = axes.plot(sizes, values, "o-", label=label if len(label) < 50 else label[-49:])
        if measure == "success_rate":
            for row, size in zip(own, sizes, strict=True):
                axes.vlines(size, *row["success_interval"], color=line.get_color(), alpha=0.4)
    if measure == "success_rate":
        for n, rate in enumerate(sorted({row["original_success_rate"] for row in rows} - {None})):
            axes.axhline(rate, color="grey", linestyle="--", label=None if n else "the original")
        axes.set(title="success rate, with 95% intervals", ylim=(0, 1.05))
    else:
        is_positive = all(row[measure] > 0 for row in rows)
        axes.set(title=measure.replace("_", " "), yscale="log" if is_positive else "linear")
        axes.margins(y=0.15)
    axes.set_xlabel("MB on disk")
    axes.margins(x=0.15)
    axes.grid(alpha=0.3, which="both")
