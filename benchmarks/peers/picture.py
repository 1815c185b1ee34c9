"""Latency against success, in one picture."""

from collections.abc import Sequence
from pathlib import Path
from statistics import median

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.peers.measuring import Figures

_MARKERS = "osD^v"


@rc_context({"text.parse_math": False})  # A label may be the user's words.
def draw(rows: Sequence[Figures], threads: int, path: Path) -> None:
    """The first row is the yardstick. Rows that were not played are hollow, at its success."""
    original = rows[0].success
    assert original is not None
    figure = Figure((9, 4.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(100 * original.success_rate, color="grey", linestyle="--", linewidth=1)
    # The rows of one runtime share a colour, and their labels share all before the comma.
    families = [row.label.partition(",")[0] for row in rows]
    peers = list(dict.fromkeys(family for family in families if family != "calib"))
    for number, (row, family) in enumerate(zip(rows, families, strict=True)):
        is_ours, latency = family == "calib", 1e3 * median(row.seconds[threads])
        colour = "black" if is_ours else f"C{peers.index(family)}"
        axes.plot(
            latency,
            100 * (row.success or original).success_rate,
            _MARKERS[families[:number].count(family) % len(_MARKERS)],
            color=colour,
            fillstyle="full" if row.success else "none",
            markersize=11 if is_ours else 7,
            label=f"{row.label}: {latency:,.0f} ms",
        )
        if row.success:
            low, high = row.success.interval
            axes.vlines(latency, 100 * low, 100 * high, color=colour, alpha=0.35)
    axes.set_xlabel(f"Milliseconds for one call, on {threads} thread{'s' * (threads > 1)}")
    axes.set_ylabel(f"Success in {original.episodes} episodes, % (95% intervals)")
    axes.set(xlim=(0, None), ylim=(0, 100))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    is_all_played = all(row.success for row in rows)
    note = None if is_all_played else "Hollow: the original's actions, so not played"
    figure.legend(loc="outside right center", frameon=False, title=note, title_fontsize="small")
    figure.savefig(path, dpi=130)
