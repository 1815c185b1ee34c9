"""Lets the jobs of a sweep fail on their own, and gathers their results at the end."""

import json
import math
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from calib.base.errors import CalibError
from calib.base.exhaustion import explaining_exhaustion
from calib.base.notices import log
from calib.base.terminal import exiting_on_mistakes, print_table, printable
from calib.cli.composition import typed_overrides
from calib.files.documents import read_json
from calib.files.publishing import written_whole
from calib.report.report import Report
from calib.report.terminal import print_report
from calib.tracking.runs import TrackingOptions, tracked

Row = dict[str, Any]
"""What a job reports: JSON values by column, with the place of its output as `result`."""
_ROW_FILE = "result.json"
_TABLE_FILE = "comparison.json"


def keep_row(work: Callable[[], Row], launch: HydraConf) -> None:
    """Do a job, and leave its result or its failure in a file, since it may run elsewhere."""
    row: Row = {"job": launch.job.num, "overrides": typed_overrides(launch)}
    try:
        with explaining_exhaustion():
            row |= {"status": "ok", **work()}
    except Exception as error:
        expected = isinstance(error, CalibError | OSError)
        log.error("job %s: %s", launch.job.num, error, exc_info=not expected)
        row |= {"status": "failed", "result": printable(error).partition("\n")[0]}
    with written_whole(Path(launch.runtime.output_dir) / _ROW_FILE) as draft:
        draft.write_text(json.dumps(row))


class SweepTable(Callback):
    """Ends a sweep with a report and a table. Hydra calls it in the launching process.

    A command's subclass chooses both. In its rows, `overrides` holds only those that differ.
    """

    def report(self, rows: list[Row], folder: Path) -> Report:
        """Write any files about the whole sweep. What the report logs gets a W&B run of its own."""
        return Report("comparison")

    def shown(self, rows: list[Row]) -> list[Row]:
        """The rows as the terminal shows them."""
        return rows

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._folder = Path(config.hydra.sweep.dir).absolute()
        self._wandb = OmegaConf.select(config, "wandb")
        self._earlier = self._row_files()  # Other sweeps may have had the same folder.

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if not (rows := _read_rows(path for path, _ in self._row_files() - self._earlier)):
            return
        with exiting_on_mistakes():  # Hydra would make a warning of an error.
            try:
                with written_whole(self._folder / _TABLE_FILE) as draft:
                    draft.write_text(json.dumps({"jobs": rows}, indent=2))
                self._close(rows)
            finally:
                if failed := sum(row["status"] != "ok" for row in rows):
                    raise CalibError(f"{failed} of {len(rows)} jobs failed. The table says why.")

    def _close(self, rows: list[Row]) -> None:
        print_report(report := self.report(rows, self._folder))
        if report.logged:
            from calib.tracking.reports import log_report

            options, group = TrackingOptions.parse(self._wandb, "wandb"), self._folder.name
            with tracked(options, name=report.title, job_type="compare", group=group) as tracker:
                tracker.record(lambda run: log_report(run, report, options.artifact))
        print()
        print_rows(self.shown(rows))

    def _row_files(self) -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in self._folder.rglob(_ROW_FILE)}


def saved_rows(folder: Path) -> list[Row]:
    """The table of the last sweep in a folder, or else of the jobs that have ended there."""
    if not (folder / "multirun.yaml").is_file():  # Hydra writes it.
        return []
    if (table := folder / _TABLE_FILE).is_file():
        rows: list[Row] = read_json(table)["jobs"]
        return rows
    return _read_rows(folder.glob(f"*/{_ROW_FILE}"))


def print_rows(rows: Sequence[Row]) -> None:
    """Columns that a terminal has no room for go below, beside the first one again."""
    filled = dict.fromkeys(key for row in rows for key in row if row[key] is not None)
    header = sorted(filled, key=lambda key: key == "result")
    columns = [[title, *(_cell(row.get(title)) for row in rows)] for title in header]
    room = shutil.get_terminal_size().columns if sys.stdout.isatty() else math.inf
    blocks = [columns[:2]]
    for column in columns[2:]:
        if sum(max(map(len, cells)) + 2 for cells in (*blocks[-1], column)) - 2 > room:
            blocks.append(columns[:1])
        blocks[-1].append(column)
    for block in blocks:
        titles, *cells = zip(*block, strict=True)
        print(end="" if block is blocks[0] else "\n")
        print_table(titles, cells)


def _read_rows(files: Iterable[Path]) -> list[Row]:
    rows = sorted(map(read_json, files), key=lambda row: row["job"])
    shared = set.intersection(*(set(row["overrides"]) for row in rows)) if rows else set()
    return [r | {"overrides": " ".join(o for o in r["overrides"] if o not in shared)} for r in rows]


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
