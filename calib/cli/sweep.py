"""Lets the jobs of a sweep fail on their own, and gathers their results at the end."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.terminal import exiting_on_mistakes, print_table, printable, show_log
from calib.cli.composition import typed_overrides
from calib.files.cache import written_whole

Row = dict[str, Any]
_RESULT = "result.json"


def sweep_name() -> str | None:
    """The name that all jobs of this sweep share, under any launcher; None outside a sweep."""
    hydra = HydraConfig.get()
    return Path(hydra.sweep.dir).name if hydra.mode == RunMode.MULTIRUN else None


def run_job(work: Callable[[], Row]) -> None:
    """Do a job's work. In a sweep, keep its result or its failure for the closing table."""
    show_log()
    if sweep_name() is None:
        with exiting_on_mistakes():  # Here, before Hydra adds its own words.
            work()
        return
    hydra = HydraConfig.get()
    row: Row = {"job": hydra.job.num, "overrides": typed_overrides(hydra)}
    try:
        row |= {"status": "ok", **work()}
    except Exception as error:
        expected = isinstance(error, CalibError | OSError)
        log.error("job %s: %s", hydra.job.num, error, exc_info=not expected)
        row |= {"status": "failed", "result": printable(error).partition("\n")[0]}
    with written_whole(Path(hydra.runtime.output_dir) / _RESULT) as draft:
        draft.write_text(json.dumps(row))


class SweepResults(Callback):
    """Hydra calls this in the launching process, before the first job."""

    folder: ClassVar[Path | None] = None
    _earlier: ClassVar[set[tuple[Path, int]]] = set()
    """What other sweeps left, if the user gave them the same `hydra.sweep.dir`."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        SweepResults.folder = Path(config.hydra.sweep.dir).absolute()
        SweepResults._earlier = self._results()

    @classmethod
    def _results(cls) -> set[tuple[Path, int]]:
        found = cls.folder.rglob(_RESULT) if cls.folder else ()
        return {(path, path.stat().st_mtime_ns) for path in found}

    @classmethod
    def rows(cls) -> list[Row]:
        """One per job, in order; `overrides` holds only those that differ between jobs."""
        found = (path for path, _ in cls._results() - cls._earlier)
        rows = sorted((json.loads(path.read_text()) for path in found), key=lambda row: row["job"])
        shared = set.intersection(*(set(row["overrides"]) for row in rows)) if rows else set()
        for row in rows:
            row["overrides"] = " ".join(item for item in row["overrides"] if item not in shared)
        return rows


def close_sweep(rows: list[Row], columns: tuple[str, ...]) -> None:
    """Print the table, and fail if any job did."""
    header = ("job", "overrides", "status", *columns, "result")
    print()
    print_table(header, [[_cell(row.get(column)) for column in header] for row in rows])
    if failed := sum(row["status"] != "ok" for row in rows):
        raise CalibError(f"{failed} of {len(rows)} jobs failed. The table says why.")


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
