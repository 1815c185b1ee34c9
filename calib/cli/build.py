"""`calib KEY=VALUE…` and `calib.collect`: build a set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.cli.composition import Request, compose_request
from calib.cli.frame import Command
from calib.cli.original import translate_flags
from calib.cli.sweep import Row, SweepTable
from calib.report.report import Report
from calib.tracking.runs import Tracker

if TYPE_CHECKING:  # At run time they are imported when needed, so that --help is quick.
    from calib.job.settings import Settings
    from calib.sets.calibration_set import CalibrationSet


class ComparedSweep(SweepTable):
    def report(self, rows: list[Row], folder: Path) -> Report:
        from calib.report.comparison import comparison_report, is_set, write_comparison

        report, title = super().report(rows, folder), f"Sweep {folder.name}"
        if any(map(is_set, rows)):
            write_comparison(folder / "comparison.html", title, rows)
            without_links = comparison_report(title, rows)
            report.logged = without_links.logged | {"report": without_links}
        return report

    def shown(self, rows: list[Row]) -> list[Row]:
        from calib.report.comparison import shown

        return list(map(shown, rows))


def _checked_settings(request: Request) -> "Settings":
    from calib.cli.request import read_settings
    from calib.job.job import Job

    Job.check_options(settings := read_settings(request))
    return settings


def _work(
    settings: "Settings", request: Request, tracker: Tracker
) -> tuple["CalibrationSet | None", Report]:
    from calib.job.report import build_report
    from calib.job.runner import run

    result = run(settings, tracker)
    return result.samples, build_report(result)


COMMAND = Command(
    "config",
    _checked_settings,
    _work,
    job_type="calibrate",
    run_name="set",
    run_config=lambda settings, request: settings.recorded,
    read_arguments=translate_flags,
)


def collect_set(overrides: Sequence[str], keys: Mapping[str, Any]) -> "CalibrationSet":
    request = compose_request("config", overrides, keys)
    if request.config["dry_run"]:
        raise CalibError("calib.collect returns a set. Use dry_run=true on the command line.")
    samples, _ = COMMAND.run(request)
    assert samples is not None
    return samples
