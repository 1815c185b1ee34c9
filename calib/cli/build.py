"""`python -m calib KEY=VALUE…` and `calib.collect`: build a set."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from calib.base.errors import CalibError
from calib.base.terminal import format_size, print_table, show_log
from calib.cli.composition import compose, composing, plain, run_app
from calib.cli.original import translate_flags
from calib.cli.overrides import as_overrides
from calib.cli.sweep import Row, SweepResults, close_sweep, run_job, sweep_name

if TYPE_CHECKING:
    from calib.job.provenance import Invocation
    from calib.job.runner import Outcome
    from calib.job.settings import Settings
    from calib.sets.calibration_set import CalibrationSet


def run_build(arguments: Sequence[str]) -> None:
    run_app("config", _job, translate_flags(arguments))
    if rows := SweepResults.rows():
        close_sweep(rows, ("frames", "size"))


def collect_set(overrides: Sequence[str], keys: Mapping[str, Any]) -> "CalibrationSet":
    from calib.cli.request import read_request

    show_log()
    with composing():
        config = compose("config", as_overrides(overrides, keys))
        settings, invocation = read_request(plain(config), config.hydra, None)
    if settings.dry_run:
        raise CalibError("calib.collect returns a set. Use dry_run=true on the command line.")
    outcome = _build(settings, invocation)
    assert outcome.samples is not None
    return outcome.samples


def _job(config: DictConfig) -> None:
    def work() -> Row:
        from calib.cli.request import read_request

        outcome = _build(*read_request(plain(config), HydraConfig.get(), sweep_name()))
        size = format_size(_size(outcome))
        return {"frames": len(outcome.job.plan), "size": size, "result": str(outcome.folder)}

    run_job(work)


def _build(settings: "Settings", invocation: "Invocation") -> "Outcome":
    from calib.job.runner import run
    from calib.tracking.runs import track
    from calib.tracking.set_run import log_outcome

    outcome = run(settings, invocation)
    if outcome.samples is None:
        _print_plan(outcome)
        return outcome
    _print_summary(outcome, outcome.samples)
    fill = partial(log_outcome, outcome, outcome.samples)
    about: Mapping[str, Any] = {"group": invocation.sweep, "config": invocation.config}
    print("W&B:", track(settings.wandb, fill, name=settings.name, job_type="calibrate", **about))
    return outcome


def _size(outcome: "Outcome") -> float:
    if outcome.samples is None:
        return outcome.size
    return float(sum(file["size"] for file in outcome.samples.metadata["files"].values()))


def _print_plan(outcome: "Outcome") -> None:
    print_table(("dataset", "task", "episodes", "frames"), outcome.job.tasks())
    print(
        f"Dry run: {len(outcome.job.plan)} frames, about {format_size(outcome.size)} on disk, "
        f"would go to {outcome.folder}"
    )


def _print_summary(outcome: "Outcome", samples: "CalibrationSet") -> None:
    metadata = samples.metadata
    what = (
        f"{len(samples)} frames from {metadata['num_episodes']} episodes and "
        f"{len(outcome.job.tasks())} tasks, {format_size(_size(outcome))}"
    )
    if outcome.seconds:
        print(f"Wrote {what}, in {outcome.seconds:.1f} s.")
    else:
        print(f"The set is up to date: {what}.")
    rows = [("Set:", samples.path)]
    rows += [
        ("Report:", samples.path / name) for name in metadata["files"] if name.endswith(".html")
    ]
    print_table(None, rows)
