"""The comparison that ends a sweep of sets, and that `calib inspect` gives again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from omegaconf import DictConfig, OmegaConf

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.paths import user_path
from calib.base.terminal import print_table
from calib.cli.sweep import Row, SweepTable, print_rows, saved_rows
from calib.files.publishing import written_whole

if TYPE_CHECKING:  # At run time they are imported when needed, so that --help is quick.
    from wandb import Run

_PAGE_MARK = b"<h2>Each set</h2>"  # Every release's comparison has this heading.


class ComparedSweep(SweepTable):
    def on_multirun_start(self, config: DictConfig, **kwargs: object) -> None:
        super().on_multirun_start(config, **kwargs)
        self._wandb = OmegaConf.select(config, "wandb")

    def close(self, rows: list[Row], folder: Path) -> None:
        from calib.report.comparison import comparison_page, is_set, shown
        from calib.tracking.options import TrackingOptions
        from calib.tracking.runs import tracked

        if any(map(is_set, rows)):
            title = f"Sweep {folder.name}"
            print()
            with tracked(
                TrackingOptions.parse(self._wandb, "wandb"),
                name="comparison",
                job_type="compare",
                group=folder.name,
                config={},
            ) as tracker:
                _write(folder / "comparison.html", comparison_page(title, rows, folder))
                tracker.record(lambda run: _log(run, rows, comparison_page(title, rows)))
        super().close([shown(row) for row in rows], folder)


def _log(run: "Run", rows: Sequence[Row], page: str) -> None:
    import wandb

    from calib.report.comparison import FIGURES
    from calib.tracking.runs import table

    columns = ("job", "overrides", "status", *FIGURES, "advice", "result")
    told = (row | {"advice": "\n".join(row.get("advice") or ())} for row in rows)
    cells = ([row.get(column) for column in columns] for row in told)
    run.log({"comparison": table(columns, cells), "report": wandb.Html(page, inject=False)})


def rows_to_compare(locations: Sequence[str]) -> list[Row]:
    """Those of several sets, of a folder of sets or of a sweep. Empty for anything else."""
    from calib.report.comparison import compare
    from calib.sets.metadata import metadata_files
    from calib.tracking.artifacts import load_set

    sets: list[str | Path] = []
    for location in locations:
        folder = user_path(location)
        if rows := saved_rows(folder):
            if len(locations) == 1:
                return [_with_figures(row) for row in rows]
            sets += [row["result"] for row in rows if row["status"] == "ok"]
        elif len(own := metadata_files(folder)) == 1:
            sets.append(location)
        else:
            sets += own or _sets_below(folder) or [location]
    return [] if sets == [locations[0]] else compare([load_set(location) for location in sets])


def _sets_below(folder: Path) -> list[Path]:
    """A dataset or a checkpoint stays one, also if sets were written into it."""
    from calib.contracts.opening import detect_format
    from calib.sets.metadata import FRAMES, metadata_files

    holders = {path.parent for path in folder.glob(f"[!.]*/*{FRAMES}")}
    if not holders or (folder / "config.json").exists():
        return []
    with suppress(CalibError):
        detect_format(str(folder))
        return []
    return [file for holder in sorted(holders) for file in metadata_files(holder)]


def _with_figures(row: Row) -> Row:
    """Release 1.0.0 kept only where a job's set is."""
    from calib.report.comparison import figures
    from calib.sets.locate import open_set

    if row.keys() == {"job", "overrides", "status", "frames", "size", "result"}:
        try:
            return row | figures(open_set(row["result"]))
        except CalibError as error:
            log.info("%s", error)
    return row


def print_comparison(rows: Sequence[Row], as_json: bool, page: Path | None) -> None:
    from calib.report.comparison import comparison_page, shown

    if page and page.is_file() and _PAGE_MARK not in page.read_bytes():
        raise CalibError(f"{page} exists, and is not a comparison. Give --html another name.")
    if as_json:
        print(json.dumps(rows, indent=2))
    else:
        print_rows([shown(row) for row in rows])
        told = [(r.get("job", r.get("set")), line) for r in rows for line in r.get("advice") or ()]
        if told:
            print()
            print_table(("", "advice"), told)
    if page:
        _write(page, comparison_page("Comparison", rows, page.parent))


def _write(path: Path, page: str) -> None:
    with written_whole(path) as draft:
        draft.write_text(page, "utf-8", "replace")
    log.info("Comparison: %s", path)
