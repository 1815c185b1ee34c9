"""`python -m calib KEY=VALUE…` and `calib.collect`: build a set."""

import atexit
import gc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from calib.base.errors import CalibError
from calib.base.terminal import format_size, print_table
from calib.cli.app import run_app
from calib.cli.composition import Request, compose_request
from calib.cli.locations import with_readers
from calib.cli.original import translate_flags
from calib.cli.overrides import as_overrides
from calib.cli.sweep import Row

if TYPE_CHECKING:  # At run time they are imported when needed, so that --help is quick.
    from calib.job.runner import JobResult
    from calib.sets.calibration_set import CalibrationSet


def run_build(arguments: Sequence[str]) -> None:
    _start_and_end_quickly()
    run_app("config", _work, translate_flags(arguments))


def _start_and_end_quickly() -> None:
    """These belong to the whole process, so `calib.collect` leaves them to its caller."""
    gc.set_threshold(20_000)  # Most new objects are imports', and are never garbage.
    atexit.register(gc.freeze)


def collect_set(overrides: Sequence[str], keys: Mapping[str, Any]) -> "CalibrationSet":
    request = compose_request("config", with_readers("config", as_overrides(overrides, keys), None))
    if request.config["dry_run"]:
        raise CalibError("calib.collect returns a set. Use dry_run=true on the command line.")
    samples = _build(request).samples
    assert samples is not None
    return samples


def _work(request: Request) -> Row:
    from calib.report.comparison import figures

    outcome = _build(request)
    if request.sweep and outcome.samples is not None:
        return figures(outcome.samples)
    size = format_size(_size(outcome))
    return {"frames": len(outcome.job.plan), "size": size, "result": str(outcome.folder)}


def _build(request: Request) -> "JobResult":
    from calib.cli.request import read_settings
    from calib.job.figures import log_result
    from calib.job.job import Job
    from calib.job.runner import run
    from calib.tracking.runs import tracked

    settings = read_settings(request)
    if settings.dry_run:
        outcome = run(settings)
        _print_plan(outcome)
        return outcome
    Job.check_options(settings)  # A typing mistake is not worth a run.
    about: dict[str, Any] = {"group": settings.sweep, "config": settings.recorded}
    with tracked(settings.wandb, name=settings.name, job_type="calibrate", **about) as tracker:
        outcome = run(settings, tracker)
        samples, speed = outcome.samples, outcome.made / outcome.seconds if outcome.made else None
        assert samples is not None
        _print_summary(outcome, samples)
        tracker.record(lambda run: log_result(run, outcome.job, samples, outcome.report, speed))
    return outcome


def _size(outcome: "JobResult") -> float:
    if outcome.samples is None:
        return outcome.size
    return outcome.samples.record.size


def _print_plan(outcome: "JobResult") -> None:
    print_table(("dataset", "task", "episodes", "frames"), outcome.job.plan.tasks())
    print(
        f"Dry run: {len(outcome.job.plan)} frames, about {format_size(outcome.size)} on disk, "
        f"would go to {outcome.folder}"
    )


def _print_summary(outcome: "JobResult", samples: "CalibrationSet") -> None:
    metadata = samples.record
    what = (
        f"{len(samples)} frames from {metadata.num_episodes} episodes and "
        f"{len(outcome.job.plan.tasks())} tasks, {format_size(_size(outcome))}"
    )
    if outcome.seconds:
        print(f"Wrote {what}, in {outcome.seconds:.1f} s.")
    else:
        print(f"The set is up to date: {what}.")
    rows: list[tuple[str, object]] = [("Set:", samples.path)]
    rows += [("Report:", samples.path / name) for name in metadata.files if name.endswith(".html")]
    print_table(None, rows + [("Advice:", advice) for advice in metadata.provenance.advice])
