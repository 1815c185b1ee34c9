"""`calib serve KEY=VALUE…`."""

import os
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from calib.base.errors import CalibError
from calib.base.terminal import exiting_on_mistakes
from calib.cli.composition import Request
from calib.cli.frame import Command
from calib.cli.request import with_plugins
from calib.cli.sweep import SweepTable
from calib.report.report import Report, Table
from calib.serve.settings import ServeSettings
from calib.tracking.runs import Tracker

_KEY_VARIABLE = "CALIB_API_KEY"
_TYPED_KEY = re.compile(r"[-+]*api[-_]?key=(['\"]?)(.*)\1", re.DOTALL | re.IGNORECASE)


def _without_key(arguments: Sequence[str]) -> list[str]:
    """Move a typed key to the environment, since Hydra and W&B write down the arguments."""
    kept = []
    for argument in arguments:
        typed = _TYPED_KEY.fullmatch(argument)
        if typed is None or typed[2].startswith("${oc.env:"):
            kept.append(argument)
        elif typed[2] == "null":
            os.environ.pop(_KEY_VARIABLE, None)
        else:
            os.environ[_KEY_VARIABLE] = typed[2]
    return kept


class KeylessSweep(SweepTable):
    """Stops a sweep whose YAML file spells out the key, before Hydra saves the configuration."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with exiting_on_mistakes():  # Hydra would make a warning of an error.
            if not OmegaConf.is_interpolation(config, "api_key") and config.api_key is not None:
                raise CalibError(
                    "A sweep saves its configuration, which holds api_key. Take the key out of "
                    f"the YAML file, and set it in {_KEY_VARIABLE}."
                )
        super().on_multirun_start(config, **kwargs)


def _api_key(configured: object) -> str | None:
    key = os.environ.get(_KEY_VARIABLE) if configured is None else str(configured)
    if key is None:
        return None
    # An empty key is more likely an unset variable than a wish to let everyone in.
    if not re.fullmatch(r"[ -~]+", key := key.strip()):
        raise CalibError(
            f"The key in api_key or {_KEY_VARIABLE} is empty, or has characters that an HTTP "
            "header cannot carry. Use printable ASCII, or api_key=null for no key."
        )
    os.environ[_KEY_VARIABLE] = key  # Whatever calib prints is cleared of this variable's value.
    return key


def _read_settings(request: Request) -> ServeSettings:
    """The settings are logged, so they never hold the key."""
    config = with_plugins(request, "model")
    _api_key(config.pop("api_key", None))  # A key that is not valid is refused before a run starts.
    return ServeSettings.parse(config)


def _work(settings: ServeSettings, request: Request, tracker: Tracker) -> tuple[None, Report]:
    from calib.serve.server import serve

    figures = serve(settings, _api_key(request.config.get("api_key")), tracker.log)
    report = Report(settings.name or COMMAND.run_name, logged=figures)
    report.row = figures | {"result": settings.record}
    rows = [(f"{name}:", f"{value:,.0f}") for name, value in figures.items()]
    report.add("", Table(None, rows), printed=True)
    return None, report


COMMAND: Command[ServeSettings, None] = Command(
    "serve",
    _read_settings,
    _work,
    job_type="serve",
    run_name="server",
    read_arguments=_without_key,
    always_uses_torch=False,
)
