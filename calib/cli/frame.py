"""What build, quantize, evaluate and serve have in common, in a shell and in Python alike."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from calib.base.runtime import using_threads
from calib.cli.app import run_app
from calib.cli.composition import Request, compose_request
from calib.cli.help import Meanings
from calib.cli.locations import with_readers
from calib.cli.overrides import as_overrides
from calib.cli.sweep import Row
from calib.job.command import CommandSettings
from calib.report.report import Report
from calib.report.terminal import print_report
from calib.tracking.runs import Tracker, tracked

Settings = TypeVar("Settings", bound=CommandSettings)
Result = TypeVar("Result")


def _all_settings(settings: CommandSettings, request: Request) -> dict[str, Any]:
    return settings.model_dump(mode="json")


@dataclass(frozen=True)
class Command(Generic[Settings, Result]):
    """Composes the keys, reads the settings, does the work in a W&B run, and shows its report."""

    config_name: str
    """The command's file in `conf/`."""
    read_settings: Callable[[Request], Settings]
    work: Callable[[Settings, Request, Tracker], tuple[Result, Report]]
    job_type: str
    run_name: str
    """The name of the W&B run until the report's title replaces it, unless `name` is given."""
    run_config: Callable[[Settings, Request], dict[str, Any]] = _all_settings
    read_arguments: Callable[[Sequence[str]], Sequence[str]] = list
    """Rewrites the command line before Hydra sees it."""
    meanings: Meanings | None = None

    def main(self, arguments: Sequence[str]) -> None:
        run_app(self.config_name, self._row, self.read_arguments(arguments), self.meanings)

    def call(self, overrides: Sequence[str], keys: Mapping[str, Any]) -> Result:
        return self.run(self.request(overrides, keys))[0]

    def request(self, overrides: Sequence[str], keys: Mapping[str, Any]) -> Request:
        arguments = with_readers(self.config_name, as_overrides(overrides, keys), None)
        return compose_request(self.config_name, arguments)

    def run(self, request: Request) -> tuple[Result, Report]:
        """Mistaken settings and dry runs start no W&B run."""
        settings = self.read_settings(request)
        if getattr(settings, "dry_run", False):
            return self._work_and_print(settings, request, Tracker())

        from calib.tracking.reports import log_report

        with tracked(
            settings.wandb,
            name=settings.name or self.run_name,
            job_type=self.job_type,
            group=request.sweep,
            config=self.run_config(settings, request),
        ) as tracker:
            result, report = self._work_and_print(settings, request, tracker)
            tracker.record(lambda run: log_report(run, report, settings.wandb.artifact))
        return result, report

    def _work_and_print(
        self, settings: Settings, request: Request, tracker: Tracker
    ) -> tuple[Result, Report]:
        with using_threads(settings.threads):
            result, report = self.work(settings, request, tracker)
        print_report(report)
        return result, report

    def _row(self, request: Request) -> Row:
        return self.run(request)[1].row
