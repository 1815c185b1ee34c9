"""Turns a request for a set into a job's typed settings."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log
from calib.cli.checkpoints import local_checkpoint
from calib.cli.composition import NOT_RECORDED, Request, compose, options_of, plain
from calib.cli.default_name import default_name
from calib.job.settings import DatasetPart, Settings


def read_settings(request: Request) -> Settings:
    config = deepcopy(request.config) | {g: plugin_config(request, g) for g in registry.GROUPS}
    if request.choices.get("experiment"):
        _drop_foreign_keys(config["sampler"], request.overrides)
    if config.get("content") == "observations":
        config["format"] = _format_for_observations(config["format"], request.overrides)
    is_unnamed = config["name"] is None
    if is_unnamed:
        config["name"] = default_name(request.choices, config)
    values = {key: value for key, value in config.items() if key != "dataset"}
    recorded = {key: value for key, value in config.items() if key not in NOT_RECORDED}
    if is_unnamed and "auto" in (request.choices["model"], request.choices["dataset"]):
        recorded["name"] = None  # `Metadata.artifact_name` goes by this.
    asked = {"command": request.command(), "recorded": recorded, "sweep": request.sweep}
    return Settings.parse({**values, **asked, "parts": dataset_parts(request)})


def plugin_config(request: Request, group: registry.Group) -> dict[str, Any]:
    """A group's keys, with the `plugin` that reads them."""
    config, chosen = request.config.get(group), request.choices.get(group)
    if not isinstance(config, dict):
        raise CalibError(f"{group} must be one of the options that `calib list` shows.")
    if "plugin" not in config and chosen not in registry.names(group):
        raise CalibError(
            f"The file of {group}={chosen} names no plugin. Start it with "
            "`defaults: [OPTION]` to extend one of `calib list`, or give it a `plugin` key."
        )
    if group == "model" and isinstance(config.get("checkpoint"), str):
        config = config | {"checkpoint": local_checkpoint(config["checkpoint"])}
    return config | {"plugin": config.get("plugin", chosen)}


def _format_for_observations(chosen: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    """One that holds them, unless the user named a format."""
    formats = registry.names("format")
    fitting = [name for name in formats if "observations" in registry.find("format", name).holds]
    is_named = any(override.startswith("format=") for override in typed)
    return chosen if is_named or chosen["plugin"] in fitting else {"plugin": fitting[0]}


def _drop_foreign_keys(sampler: dict[str, Any], typed: list[str]) -> None:
    """An experiment's sampler settings may mean nothing to a sampler chosen instead."""
    known = {"plugin", *registry.find("sampler", sampler["plugin"]).options_class().model_fields}
    for key in sorted(sampler.keys() - known):
        if not any(f"sampler.{key}=" in override for override in typed):
            log.info("The experiment's sampler.%s does not apply to this sampler.", key)
            del sampler[key]


def dataset_parts(request: Request) -> list[DatasetPart]:
    """The one dataset that was asked for, or each of a mixture."""
    dataset = plugin_config(request, "dataset")
    if dataset["plugin"] != "mixture":
        return [DatasetPart(dataset=dict(dataset))]
    parts = dataset["parts"]
    if not parts or not isinstance(parts, list):
        raise CalibError(
            "A mixture needs a list of datasets, such as "
            "'dataset.parts=[{dataset: OPTION, episodes: 10}, {path: /data/mine}]'."
        )
    # Whatever differs from the defaults was set for the whole mixture.
    defaults = _preset("auto", request.config_dir)
    shared = {
        key: value
        for key, value in dataset.items()
        if key not in ("plugin", "parts", "name") and value != defaults.get(key)
    }
    return [_part(part, shared, request.config_dir) for part in parts]


def _part(part: object, shared: Mapping[str, Any], folder: Path | None) -> DatasetPart:
    if not isinstance(part, dict):
        is_preset = part in list(options_of("dataset", folder)) and not Path(str(part)).exists()
        part = {"dataset" if is_preset else "path": part}
    own = {key: value for key, value in part.items() if key not in ("dataset", "episodes")}
    dataset = {**_preset(str(part.get("dataset", "auto")), folder), **shared, **own}
    if dataset["plugin"] == "mixture":
        raise CalibError("A mixture cannot hold another. List all its datasets in dataset.parts.")
    return DatasetPart.parse(
        {"dataset": dataset, "episodes": part.get("episodes")}, "dataset.parts"
    )


def _preset(name: str, folder: Path | None) -> dict[str, Any]:
    return {"plugin": name, **plain(compose("config", [f"dataset={name}"], folder))["dataset"]}
