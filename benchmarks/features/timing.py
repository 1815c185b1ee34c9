"""What a feature is, and how its rows are measured."""

import io
import os
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

from benchmarks.keeping import WORK
from benchmarks.processes import children_seconds, watch

INTERFACES = ("Python", "command", "server")
_COLUMNS = "Feature|Through|Small input|Time|Ten times as large|Start|Each|Floor|Each ÷ floor"
HEADER = f"| {_COLUMNS.replace('|', ' | ')} |\n{'|---' * 9}|"
_QUICK = 4  # seconds

Work = Callable[[], object]
Way = Callable[[int, Path], Work]
"""It makes an input of so many units, and returns the work to be timed. The folder is empty."""


@dataclass(frozen=True)
class Feature:
    name: str
    small: int
    unit: str
    ways: Mapping[str, Way]
    """By the names of their interfaces."""
    floor: Callable[[], float]
    """The least seconds that a unit can take."""


def rows(feature: Feature, interfaces: Collection[str]) -> Iterator[str]:
    ways = {name: way for name, way in feature.ways.items() if name in interfaces}
    WORK.mkdir(parents=True, exist_ok=True)
    floor = feature.floor() if ways else 0
    for interface, way in ways.items():
        if interface == "Python":
            _seconds(way, feature.small)  # The first call also imports.
        small, large = _best(way, feature.small), _best(way, 10 * feature.small)
        each = max(0, large - small) / (9 * feature.small)
        start = max(0, small - feature.small * each)
        cells = [feature.name, interface, f"{feature.small:,} {feature.unit}", _shown(small)]
        cells += [f"{large / small:.1f}×", *map(_shown, (start, each, floor))]
        yield f"| {' | '.join(cells)} | {each / floor:.1f} |"


def _shown(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def _best(way: Way, size: int) -> float:
    """Of up to three runs while they are quick. The kernel's time for a write varies manifold."""
    times: list[float] = []
    while len(times) < 3 and sum(times) < _QUICK:
        times.append(_seconds(way, size))
    return min(times)


def _seconds(way: Way, size: int) -> float:
    with prepared(way, size) as work:
        return processor_seconds(work)


@contextmanager
def prepared(way: Way, size: int) -> Iterator[Work]:
    """The work, with an empty folder and an empty cache."""
    with (
        TemporaryDirectory(dir=WORK) as scratch,
        mock.patch.dict(os.environ, CALIB_CACHE=f"{scratch}/cache"),
        redirect_stdout(io.StringIO()),
    ):
        work = way(size, Path(scratch, "work"))
        shutil.rmtree(f"{scratch}/cache", ignore_errors=True)
        yield work


def processor_seconds(work: Work) -> float:
    """Of this process, and of those that the work starts and waits for."""
    before = time.process_time() + children_seconds()
    work()
    return time.process_time() + children_seconds() - before


def with_keys(
    function: Callable[..., object],
    keys: Callable[[int, Path], list[str]],
    command: list[str] | None = None,
) -> dict[str, Way]:
    """The ways of a function that takes a command's keys. `command` adds the command itself."""

    def way(run: Callable[..., object], size: int, folder: Path) -> Work:
        return partial(run, *keys(size, folder), f"output_dir={folder}/output")

    ways: dict[str, Way] = {"Python": partial(way, function)}
    return ways if command is None else ways | {"command": partial(way, partial(watch, *command))}
