"""Turns a composed configuration into a job's typed settings."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log
from calib.cli.composition import compose, options_of, plain, typed_overrides
from calib.job.provenance import Invocation
from calib.job.settings import Part, Settings

_NOT_RECORDED = ("output_dir", "overwrite", "dry_run", "executor", "wandb", "hydra")
"""Keys with no effect on the data. Without them, equal sets are equal in every byte."""


def read_request(
    config: dict[str, Any], hydra: Any, sweep: str | None
) -> tuple[Settings, Invocation]:
    """`hydra` is Hydra's own node of the configuration."""
    choices = hydra.runtime.choices
    for group in registry.GROUPS:
        if not isinstance(config.get(group), dict):
            raise CalibError(f"{group} must be one of the options that `calib list` shows.")
        if "plugin" not in config[group] and choices[group] not in registry.names(group):
            raise CalibError(
                f"The file of {group}={choices[group]} names no plugin. Start it with "
                "`defaults: [OPTION]` to extend one of `calib list`, or give it a `plugin` key."
            )
        config[group].setdefault("plugin", choices[group])
    if choices.get("experiment"):
        _drop_foreign_keys(config["sampler"], typed_overrides(hydra))
    if config["name"] is None:
        words = [choices[group] for group in ("model", "dataset", "sampler")]
        part = config["sampler"].get("part", "all")
        config["name"] = "_".join(words if part == "all" else [*words, str(part)]).replace("/", "_")
    values = {key: value for key, value in config.items() if key != "dataset"}
    settings = Settings.parse({**values, "parts": _parts(config["dataset"])})
    recorded = {key: value for key, value in config.items() if key not in _NOT_RECORDED}
    return settings, Invocation(recorded, _command(hydra), sweep)


def _drop_foreign_keys(sampler: dict[str, Any], typed: list[str]) -> None:
    """An experiment's sampler settings may mean nothing to a sampler chosen instead."""
    known = {"plugin", *registry.find("sampler", sampler["plugin"]).options_class().model_fields}
    for key in sorted(sampler.keys() - known):
        if not any(f"sampler.{key}=" in override for override in typed):
            log.info("The experiment's sampler.%s does not apply to this sampler.", key)
            del sampler[key]


def _command(hydra: Any) -> str:
    def key(override: str) -> str:
        return override.lstrip("+~").split("=")[0].split(".")[0]

    folders = [s.path for s in hydra.runtime.config_sources if s.provider == "command-line"]
    flags = [word for folder in folders for word in ("--config-dir", folder)]
    overrides = [
        override for override in typed_overrides(hydra) if key(override) not in _NOT_RECORDED
    ]
    return shlex.join(["python", "-m", "calib", *flags, *overrides])


def _parts(dataset: Mapping[str, Any]) -> list[Part]:
    if dataset["plugin"] != "mixture":
        return [Part(dataset=dict(dataset))]
    parts = dataset["parts"]
    if not parts or not isinstance(parts, list):
        raise CalibError(
            "A mixture needs a list of datasets, such as "
            "'dataset.parts=[{dataset: libero_goal, episodes: 10}, {path: /data/mine}]'."
        )
    # Whatever differs from the defaults was set for the whole mixture.
    defaults = _preset("auto")
    shared = {
        key: value
        for key, value in dataset.items()
        if key not in ("plugin", "parts", "name") and value != defaults.get(key)
    }
    return [_part(part, shared) for part in parts]


def _part(part: object, shared: Mapping[str, Any]) -> Part:
    if not isinstance(part, dict):
        is_preset = part in list(options_of("dataset")) and not Path(str(part)).exists()
        part = {"dataset" if is_preset else "path": part}
    own = {key: value for key, value in part.items() if key not in ("dataset", "episodes")}
    dataset = {**_preset(str(part.get("dataset", "auto"))), **shared, **own}
    if dataset["plugin"] == "mixture":
        raise CalibError("A mixture cannot hold another. List all its datasets in dataset.parts.")
    return Part.parse({"dataset": dataset, "episodes": part.get("episodes")}, "dataset.parts")


def _preset(name: str) -> dict[str, Any]:
    return {"plugin": name, **plain(compose("config", [f"dataset={name}"]))["dataset"]}
