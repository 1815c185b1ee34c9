"""The plots that end a sweep: size and latency, against each error and against success."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any, NamedTuple

from calib.files.publishing import written_whole
from calib.quantize.language.report import MEASURES

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = Mapping[str, Any]

_SETS_THE_TYPES = re.compile(r"(^| )\+*(type|bits|size|recipe)=\S+")
_SETS_THE_STEPS = re.compile(r"(^| )\+*model\.num_steps=\S+")


class Cost(NamedTuple):
    """What a plot has across."""

    key: str
    unit: float
    label: str


COSTS = {
    "size": Cost("bytes", 10**6, "MB on disk"),
    "latency": Cost("latency_ms", 1, "milliseconds a call"),
}


def sweep_figures(quality: Mapping[str, Any]) -> dict[str, Any]:
    """The figures of a whole policy that a sweep tabulates and plots."""
    keys = ("type", "method", "bytes", "bits_per_weight", "relative_action_error", "success_rate")
    figures = {key: quality.get(key) for key in (*keys, "shifted_action_error", "num_steps")}
    seconds = quality.get("latency_seconds") or {}
    for key, policy in (("latency_ms", "compact"), ("original_latency_ms", "original")):
        figures[key] = seconds.get(policy) and 1000 * seconds[policy]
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


def plot_sweep(rows: Sequence[Row], path: Path, cost: Cost = COSTS["size"]) -> bool:
    """Returns whether anything was plotted."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    rows = [
        row | {"across": row[cost.key] / cost.unit} for row in map(dict, rows) if row.get(cost.key)
    ]
    if not (measures := measures_of(rows)):
        return False
    figure = Figure((max(6, 4.6 * len(measures)), 4), layout="constrained")
    panels = figure.subplots(1, len(measures), squeeze=False)[0]
    for axes, measure in zip(panels, measures, strict=True):
        measured = [row for row in rows if row.get(measure) is not None]
        _draw(axes, measured, measure, cost)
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
        if _SETS_THE_STEPS.search(row["overrides"]):
            text = f"{row['num_steps']} step{'s' if row['num_steps'] > 1 else ''}"
        point = row["across"], row[measure]
        axes.annotate(text, point, (4, 4), textcoords="offset points", fontsize=8)


def _draw(axes: "Axes", rows: Sequence[Row], measure: str, cost: Cost) -> None:
    """A line joins the jobs that differ only in their steps or, failing that, in their types."""
    has_steps = any(_SETS_THE_STEPS.search(row["overrides"]) for row in rows)
    lines = defaultdict(list)
    for row in sorted(rows, key=lambda row: row["across"]):
        others = (
            (_SETS_THE_STEPS if has_steps else _SETS_THE_TYPES).sub("", row["overrides"]).strip()
        )
        lines[others or f"method={row['method']}"].append(row)
    for label, own in sorted(lines.items()):
        sizes, values = [row["across"] for row in own], [row[measure] for row in own]
        (line,) = axes.plot(sizes, values, "o-", label=label if len(label) < 50 else label[-49:])
        if measure == "success_rate":
            for row, size in zip(own, sizes, strict=True):
                axes.vlines(size, *row["success_interval"], color=line.get_color(), alpha=0.4)
    if measure == "success_rate":
        for n, rate in enumerate(sorted({row["original_success_rate"] for row in rows} - {None})):
            axes.axhline(rate, color="grey", linestyle="--", label=None if n else "the original")
        axes.set(title="success rate, with 95% intervals", ylim=(0, 1.05))
    else:
        axes.set(title=measure.replace("_", " "))
        _scale_errors(axes, [row[measure] for row in rows])
    if originals := list(filter(None, (row.get(f"original_{cost.key}") for row in rows))):
        axes.axvline(median(originals), color="grey", linestyle=":", label="the original's latency")
    axes.set_xlabel(cost.label)
    axes.margins(x=0.15)
    # Methods of one type differ by a few bytes of their manifests, which must not fill the axis.
    least, most = axes.get_xlim()
    middle = (least + most) / 2
    axes.set_xlim(min(least, 0.9 * middle), max(most, 1.1 * middle))
    axes.grid(alpha=0.3)


def _scale_errors(axes: "Axes", errors: Sequence[float]) -> None:
    """The axis is logarithmic only if the errors span a decade, and its labels are decimals."""
    from matplotlib.ticker import LogLocator

    if 0 < 10 * min(errors) < max(errors):
        axes.set_yscale("log")
        axes.minorticks_off()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5), numticks=10))
        axes.yaxis.set_major_formatter("{x:g}")
    axes.margins(y=0.15)
