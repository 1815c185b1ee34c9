"""The comparison that ends a sweep of sets, and that `calib inspect` gives again."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.paths import user_path
from calib.base.terminal import print_table
from calib.cli.sweep import Row, SweepTable, print_rows, saved_rows
from calib.contracts.opening import detect_format
from calib.files.publishing import written_whole
from calib.report.comparison import compare, comparison_report, is_set, shown
from calib.report.page import render_page
from calib.report.report import Report
from calib.sets.metadata import FRAMES, metadata_files
from calib.tracking.artifacts import load_set

_PAGE_MARK = b"<h2>Each set</h2>"  # Every release's comparison has this heading.


class ComparedSweep(SweepTable):
    def report(self, rows: list[Row], folder: Path) -> Report:
        report, title = super().report(rows, folder), f"Sweep {folder.name}"
        if any(map(is_set, rows)):
            _write(folder / "comparison.html", comparison_report(title, rows, folder))
            without_links = comparison_report(title, rows)
            report.logged = without_links.logged | {"report": without_links}
        return report

    def shown(self, rows: list[Row]) -> list[Row]:
        return list(map(shown, rows))


def rows_to_compare(locations: Sequence[str]) -> list[Row]:
    """A row for each of several sets, or of those in a folder or a sweep; otherwise none."""
    sets: list[str | Path] = []
    for location in locations:
        folder = user_path(location)
        if rows := saved_rows(folder):
            if len(locations) == 1:
                return rows
            sets += [row["result"] for row in rows if row["status"] == "ok"]
        elif len(own := metadata_files(folder)) == 1:
            sets.append(location)
        else:
            sets += own or _sets_below(folder) or [location]
    return [] if sets == [locations[0]] else compare([load_set(location) for location in sets])


def _sets_below(folder: Path) -> list[Path]:
    """The sets in a folder's subfolders, unless the folder is a dataset or a checkpoint."""
    holders = {path.parent for path in folder.glob(f"[!.]*/*{FRAMES}")}
    if not holders or (folder / "config.json").exists():
        return []
    with suppress(CalibError):
        detect_format(str(folder))
        return []
    return [file for holder in sorted(holders) for file in metadata_files(holder)]


def print_comparison(rows: Sequence[Row], as_json: bool, page: Path | None) -> None:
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
        _write(page, comparison_report("Comparison", rows, page.parent))


def _write(path: Path, report: Report) -> None:
    with written_whole(path) as draft:
        draft.write_text(render_page(report), "utf-8", "replace")
    log.info("Comparison: %s", path)
