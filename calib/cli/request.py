"""Reads a request's groups, and turns a request for a set into its typed settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log, recording
from calib.cli.checkpoints import local_checkpoint
from calib.cli.composition import NOT_RECORDED, Request, compose, options_of, plain
from calib.contracts.opening import open_reader
from calib.job.settings import DatasetPart, Settings
from calib.policy.recognition import open_model

_WORD_BYTES = 60


def read_settings(request: Request) -> Settings:
    config = with_plugins(request, *registry.GROUPS)
    if request.choices.get("experiment"):
        _drop_foreign_keys(config["sampler"], request.overrides)
    if config.get("content") == "observations":
        config["format"] = _format_for_observations(config["format"], request.overrides)
    is_unnamed = config["name"] is None
    if is_unnamed:
        config["name"] = _default_name(request.choices, config)
    values = {key: value for key, value in config.items() if key != "dataset"}
    recorded = {key: value for key, value in config.items() if key not in NOT_RECORDED}
    if is_unnamed and "auto" in (request.choices["model"], request.choices["dataset"]):
        recorded["name"] = None  # This tells `Metadata.artifact_name` that the files gave the name.
    asked = {"command": request.command(), "recorded": recorded, "sweep": request.sweep}
    return Settings.parse({**values, **asked, "parts": dataset_parts(request)})


def with_plugins(request: Request, *groups: registry.Group) -> dict[str, Any]:
    """A copy of the configuration in which these groups, and any simulator, name their plugin."""
    groups += ("simulator",) if request.config.get("simulator") is not None else ()
    return deepcopy(request.config | {group: plugin_config(request, group) for group in groups})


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


def _default_name(choices: Mapping[str, str], config: Mapping[str, Any]) -> str:
    """`<model>_<dataset>_<sampler>`, with what the files say in place of an `auto`."""
    words = [_word(group, choices[group], config[group]) for group in ("model", "dataset")]
    part = config["sampler"].get("part", "all")
    words += [choices["sampler"]] if part == "all" else [choices["sampler"], str(part)]
    return "_".join(words).replace("/", "_")


def _word(group: str, option: str, config: Mapping[str, Any]) -> str:
    # The job opens both again, and is the one to report their faults.
    with suppress(CalibError), recording(quiet=True):
        if option == "auto":
            found = open_model(config).family if group == "model" else open_reader(config).name
            plain = re.sub(r"[^\w.-]+", "-", found).encode()[:_WORD_BYTES].decode(errors="ignore")
            return plain.strip("-.") or group
    return option


def _format_for_observations(chosen: dict[str, Any], typed: list[str]) -> dict[str, Any]:
    """A format that can hold observations, unless the user named one."""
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
