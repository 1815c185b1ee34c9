"""The figures as a table in Markdown."""

from collections.abc import Mapping, Sequence
from statistics import median

import numpy as np

from benchmarks.peers.measuring import AS_THE_ORIGINAL, Figures
from calib.evaluate.success import compare_success

_RESAMPLES = 2000
_MARGIN = 0.05  # It decides only a verdict, which the table does not give.


def table(rows: Sequence[Figures], not_run: Mapping[str, str]) -> str:
    """The first row is the yardstick."""
    yardstick = rows[0]
    heads = ["Policy", "Runs in"]
    for threads in yardstick.seconds:
        heads += [f"{threads} thread{'s' * (threads > 1)}", "Speed"]
    heads += ["Error", "Memory", *(["Success"] if yardstick.success else [])]
    lines = [heads, ["---"] * len(heads), *(_cells(row, yardstick) for row in rows)]
    rounds = max(map(len, yardstick.seconds.values()))
    paragraphs = [
        "\n".join(f"| {' | '.join(cells)} |" for cells in lines),
        f"A latency is the median of {rounds} whole calls. Speed is the first row's latency over "
        "the row's own, as the median over the rounds, with the noise as its 95% bootstrap "
        f"interval. Error is relative to the first row's actions on {len(yardstick.actions)} "
        "held-out frames. Memory is the peak of the whole process.",
        *(f"Not run: {label}. {reason}" for label, reason in not_run.items()),
    ]
    by_threads = [median(seconds) for _, seconds in sorted(yardstick.seconds.items())]
    if max(by_threads) > by_threads[0]:
        paragraphs.append(
            "The first row was slower on more threads, so other work held the cores. torch and "
            "ggml suffer most from that, so the speeds on more threads are void. Run it again."
        )
    return "\n\n".join(paragraphs)


def _cells(row: Figures, yardstick: Figures) -> list[str]:
    cells = [row.label, row.runtime]
    for threads, seconds in row.seconds.items():
        speed = "1×" if row is yardstick else _speed(seconds, yardstick.seconds[threads])
        cells += [f"{1e3 * median(seconds):,.0f} ms", speed]
    cells += [f"{row.error:.{'1e' if 0 < row.error < AS_THE_ORIGINAL else '4f'}}"]
    cells += [f"{row.peak_bytes / 1e6:,.0f} MB"]
    return [*cells, _success(row, yardstick)] if yardstick.success else cells


def _speed(seconds: list[float], yardstick: list[float]) -> str:
    ratios = np.divide(yardstick, seconds)
    resampled = np.random.default_rng(0).choice(ratios, (_RESAMPLES, len(ratios)))
    low, high = np.quantile(np.median(resampled, axis=1), [0.025, 0.975])
    return f"{np.median(ratios):.2f}× ({low:.2f} to {high:.2f})"


def _success(row: Figures, yardstick: Figures) -> str:
    if not (row.success and yardstick.success):
        return "not played"
    count = f"{row.success.successes} of {row.success.episodes}"
    change = compare_success(row.success, yardstick.success, _MARGIN)
    return count if row is yardstick else f"{count} ({change.lost} lost, {change.gained} gained)"
