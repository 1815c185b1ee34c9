"""`calib serve KEY=VALUE…`."""

import os
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from calib.base.errors import CalibError
from calib.base.terminal import exiting_on_mistakes, print_table
from calib.cli.app import run_app
from calib.cli.composition import Request
from calib.cli.request import plugin_config
from calib.cli.sweep import Row, SweepTable
from calib.serve.settings import ServeSettings
from calib.tracking.runs import tracked

_KEY_VARIABLE = "CALIB_API_KEY"
_TYPED_KEY = re.compile(r"[-+]*api[-_]?key=(['\"]?)(.*)\1", re.DOTALL | re.IGNORECASE)


def run_serve(arguments: Sequence[str]) -> None:
    run_app("serve", _work, _without_key(arguments))


def _without_key(arguments: Sequence[str]) -> list[str]:
    """A typed key moves to the environment: Hydra and W&B write down the arguments they see."""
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
    # An empty one is more likely an unset variable than a wish to let everyone in.
    if not re.fullmatch(r"[ -~]+", key := key.strip()):
        raise CalibError(
            f"The key in api_key or {_KEY_VARIABLE} is empty, or has characters that an HTTP "
            "header cannot carry. Use printable ASCII, or api_key=null for no key."
        )
    os.environ[_KEY_VARIABLE] = key  # Whatever calib prints is cleared of this variable's value.
    return key


def _work(request: Request) -> Row:
    config = request.config | {"model": plugin_config(request, "model")}
    api_key = _api_key(config.pop("api_key", None))
    settings = ServeSettings.parse(config)

    from calib.serve.server import serve

    with tracked(
        settings.wandb,
        name=settings.name or "server",
        job_type="serve",
        group=request.sweep,
        config=settings.model_dump(mode="json"),
    ) as tracker:
        figures = serve(settings, api_key, tracker.log)
        tracker.log(figures)
        print_table(None, [(f"{name}:", f"{value:,.0f}") for name, value in figures.items()])
    return {**figures, "result": settings.record}
