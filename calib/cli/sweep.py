"""Lets the jobs of a sweep fail on their own, and gathers their results at the end."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.conf import HydraConf
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.terminal import exiting_on_mistakes, print_table, printable
from calib.cli.composition import typed_overrides
from calib.files.cache import written_whole

Row = dict[str, Any]
"""What a job reports: JSON values by column, with the place of its output as `result`."""
_ROW_FILE = "result.json"


def keep_row(work: Callable[[], Row], launch: HydraConf) -> None:
    """Do a job, and leave its result or its failure in a file: it may be on another machine."""
    row: Row = {"job": launch.job.num, "overrides": typed_overrides(launch)}
    try:
        row |= {"status": "ok", **work()}
    except Exception as error:
        expected = isinstance(error, CalibError | OSError)
        log.error("job %s: %s", launch.job.num, error, exc_info=not expected)
        row |= {"status": "failed", "result": printable(error).partition("\n")[0]}
    with written_whole(Path(launch.runtime.output_dir) / _ROW_FILE) as draft:
        draft.write_text(json.dumps(row))


class SweepTable(Callback):
    """Hydra calls this in the launching process, before the first job and after the last."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        self._folder = Path(config.hydra.sweep.dir).absolute()
        self._earlier = self._row_files()  # Other sweeps may have had the same folder.

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        found = (json.loads(path.read_text()) for path, _ in self._row_files() - self._earlier)
        if not (rows := sorted(found, key=lambda row: row["job"])):
            return
        shared = set.intersection(*(set(row["overrides"]) for row in rows))
        for row in rows:
            row["overrides"] = " ".join(item for item in row["overrides"] if item not in shared)
        with exiting_on_mistakes():  # Hydra would make a warning of an error.
            try:
                self.close(rows, self._folder)
            finally:
                if failed := sum(row["status"] != "ok" for row in rows):
                    raise CalibError(f"{failed} of {len(rows)} jobs failed. The table says why.")

    def close(self, rows: list[Row], folder: Path) -> None:
        """Print a line for each job. `overrides` holds only those that differ between jobs."""
        filled = dict.fromkeys(key for row in rows for key in row if row[key] is not None)
        header = sorted(filled, key=lambda key: key == "result")
        print()
        print_table(header, [[_cell(row.get(column)) for column in header] for row in rows])

    def _row_files(self) -> set[tuple[Path, int]]:
        return {(path, path.stat().st_mtime_ns) for path in self._folder.rglob(_ROW_FILE)}


def _cell(value: object) -> str:
    return "-" if value is None else f"{value:.4g}" if isinstance(value, float) else str(value)
