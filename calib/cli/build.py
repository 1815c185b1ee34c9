"""`calib KEY=VALUE…` and `calib.collect`: build a set."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.cli.composition import Request
from calib.cli.frame import Command
from calib.cli.original import translate_flags
from calib.report.report import Report
from calib.tracking.runs import Tracker

if TYPE_CHECKING:  # At run time they are imported when needed, so that --help is quick.
    from calib.job.settings import Settings
    from calib.sets.calibration_set import CalibrationSet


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


def _recorded(settings: "Settings", request: Request) -> dict[str, Any]:
    return dict(settings.recorded)


COMMAND = Command(
    "config",
    _checked_settings,
    _work,
    job_type="calibrate",
    run_name="set",
    run_config=_recorded,
    read_arguments=translate_flags,
)


def collect_set(overrides: Sequence[str], keys: Mapping[str, Any]) -> "CalibrationSet":
    request = COMMAND.request(overrides, keys)
    if request.config["dry_run"]:
        raise CalibError("calib.collect returns a set. Use dry_run=true on the command line.")
    samples, _ = COMMAND.run(request)
    assert samples is not None
    return samples
