"""Runs a command as a Hydra app: once, or once for each combination of a sweep."""

import argparse
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import partial

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from omegaconf import DictConfig

from calib.base.errors import CalibError
from calib.base.paths import user_path
from calib.base.terminal import exiting_on_mistakes, show_log
from calib.cli.composition import (
    PACKAGE,
    PluginConfigs,
    Request,
    check_config_dir,
    explained,
    sweep_name,
)
from calib.cli.help import Meanings, help_text
from calib.cli.locations import with_readers
from calib.cli.overrides import protect_text
from calib.cli.sweep import Row, keep_row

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


def run_app(
    config_name: str,
    work: Callable[[Request], Row],
    arguments: Sequence[str],
    meanings: Meanings | None = None,
) -> None:
    """`work` does one job and returns its row of a sweep's table. It must be picklable."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=user_path)
    parser.add_argument("-h", "--help", action="store_true")
    flags, rest = parser.parse_known_args(arguments)
    rest = protect_text(rest, flags.multirun)
    for flag in (item for item in rest if item.startswith("--")):
        if not flag.startswith(_HYDRAS_FLAGS):
            raise CalibError(
                f"There is no flag {flag}. Settings are written KEY=VALUE; see --help."
            )
    if flags.config_dir:
        check_config_dir(flags.config_dir)
    rest = with_readers(config_name, rest, flags.config_dir)
    if flags.help:
        print(help_text(config_name, rest, flags.config_dir, meanings))
        return
    leading = ["--multirun"] if flags.multirun else []  # Hydra takes no flag between overrides.
    leading += [f"--config-dir={flags.config_dir}"] if flags.config_dir else []
    with explained(rest):
        _launch(config_name, partial(_job, work), [*leading, *rest])


def _launch(config_name: str, job: Callable[[DictConfig], None], arguments: list[str]) -> None:
    """`hydra.main` is the only public way to a sweep, and takes arguments only from `sys.argv`."""
    Plugins.instance().register(PluginConfigs)
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise errors instead of printing them.
    outer, sys.argv = sys.argv, ["calib", *arguments]
    try:
        hydra.main(f"pkg://{PACKAGE}", config_name, version_base="1.3")(job)()
    finally:
        sys.argv = outer


def _job(work: Callable[[Request], Row], config: DictConfig) -> None:
    """No error gets past here, so whatever Hydra raises is about the configuration."""
    show_log()
    launch = HydraConfig.get()
    if sweep_name(launch):
        keep_row(lambda: work(Request.of(config, launch)), launch)
        return
    try:
        with exiting_on_mistakes():
            work(Request.of(config, launch))
    except Exception:
        traceback.print_exc()
        sys.exit(1)
