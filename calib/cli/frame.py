"""What build, quantize, evaluate and serve have in common, in a shell and in Python alike."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.base.paths import user_path
from calib.base.runtime import using_threads
from calib.base.terminal import exiting_on_mistakes, show_log
from calib.cli.composition import (
    PACKAGE,
    PluginConfigs,
    Request,
    check_config_dir,
    compose_request,
    explained,
    sweep_name,
    with_readers,
)
from calib.cli.help import Meanings, help_text
from calib.cli.overrides import protect_text, swept_keys
from calib.cli.sweep import Row, keep_row
from calib.job.command import CommandSettings
from calib.report.report import Report
from calib.report.terminal import print_report
from calib.tracking.runs import Tracker, tracked

Settings = TypeVar("Settings", bound=CommandSettings)
Result = TypeVar("Result")
_HYDRAS_FLAGS = (
    "--cfg",
    "--config-",
    "--hydra-",
    "--info",
    "--package",
    "--resolve",
    "--run",
    "--shell",
)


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
    always_uses_torch: bool = True
    """If it does not, `threads` is left to its work."""

    def main(self, arguments: Sequence[str]) -> None:
        """Run once, or once for each combination of a sweep."""
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("-m", "--multirun", action="store_true")
        parser.add_argument("-cd", "--config-dir", type=user_path)
        parser.add_argument("-h", "--help", action="store_true")
        flags, rest = parser.parse_known_args(self.read_arguments(arguments))
        rest = protect_text(rest, flags.multirun)
        for flag in (item for item in rest if item.startswith("--")):
            if not flag.startswith(_HYDRAS_FLAGS):
                raise CalibError(
                    f"There is no flag {flag}. Settings are written KEY=VALUE; see --help."
                )
        if flags.config_dir:
            check_config_dir(flags.config_dir)
        rest = with_readers(self.config_name, rest, flags.config_dir)
        if flags.help:
            print(help_text(self.config_name, rest, flags.config_dir, self.meanings))
            return
        leading = ["--multirun"] if flags.multirun else []  # Hydra takes no flag between overrides.
        leading += [f"--config-dir={flags.config_dir}"] if flags.config_dir else []
        swept = swept_keys(rest) if flags.multirun else set()
        with explained(rest):
            _launch(self.config_name, lambda config: self._job(config, swept), [*leading, *rest])

    def call(self, overrides: Sequence[str], keys: Mapping[str, Any]) -> Result:
        return self.run(compose_request(self.config_name, overrides, keys))[0]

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
        with using_threads(settings.threads if self.always_uses_torch else None):
            result, report = self.work(settings, request, tracker)
        print_report(report)
        return result, report

    def _job(self, config: DictConfig, swept: Collection[str]) -> None:
        """No error gets past here, so whatever Hydra raises is about the configuration."""
        show_log()
        launch = HydraConfig.get()
        if sweep_name(launch):
            keep_row(lambda: self._row(Request.of(config, launch, swept), launch.job.num), launch)
            return
        try:
            with exiting_on_mistakes():
                self.run(Request.of(config, launch))
        except Exception:
            traceback.print_exc()
            sys.exit(1)

    def _row(self, request: Request, number: int) -> Row:
        log.info("Job %s: %s", number, " ".join(request.varied))
        return self.run(request)[1].row


def _launch(config_name: str, job: Callable[[DictConfig], None], arguments: list[str]) -> None:
    """`hydra.main` is the only public way to a sweep, and takes arguments only from `sys.argv`."""
    Plugins.instance().register(PluginConfigs)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise errors instead of printing them.
    outer, sys.argv = sys.argv, ["calib", *arguments]
    try:
        hydra.main(f"pkg://{PACKAGE}", config_name, version_base="1.3")(job)()
    finally:
        sys.argv = outer
