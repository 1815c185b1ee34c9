"""Runs Hydra with the plugins' configs in reach, and explains what it cannot compose."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import hydra
import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calib.base import registry
from calib.base.errors import CalibError, first_line, suggest
from calib.cli.overrides import as_text, protect_text

_PACKAGE = "calib.conf"
_GROUPS = (*registry.GROUPS, "experiment")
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
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)


class PluginConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for package in registry.config_packages():
            search_path.append(package, f"pkg://{package}")


def run_app(config_name: str, job: Callable[[DictConfig], Any], arguments: Sequence[str]) -> None:
    """Run `job` once, or once for each combination of a sweep."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-m", "--multirun", action="store_true")
    parser.add_argument("-cd", "--config-dir", type=lambda text: Path(text).expanduser().absolute())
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
    if flags.help:
        print(_help(config_name, rest, flags.config_dir))
        return
    Plugins.instance().register(PluginConfigs)
    # Hydra takes flags only before or after all overrides, so they are moved to the front.
    moved = ["--multirun"] * flags.multirun + [f"--config-dir={flags.config_dir}"] * bool(
        flags.config_dir
    )
    sys.argv = ["calib", *moved, *rest]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Makes Hydra raise errors instead of printing them.
    with _explained(config_name, rest, flags.config_dir):
        hydra.main(f"pkg://{_PACKAGE}", config_name, version_base="1.3")(job)()


@contextmanager
def composing() -> Iterator[None]:
    """Hydra set up for calib, also inside a program that uses Hydra itself."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    Plugins.instance().register(PluginConfigs)
    try:
        with hydra.initialize_config_module(_PACKAGE, version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def compose(config_name: str, overrides: Sequence[str]) -> DictConfig:
    """The configuration, Hydra's own node included. Call it inside `composing` or a job."""
    with _explained(config_name, overrides, None):
        return hydra.compose(config_name, list(overrides), return_hydra_config=True)


def plain(config: DictConfig) -> dict[str, Any]:
    """A configuration as dictionaries and lists, with interpolations resolved."""
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        values = OmegaConf.to_container(own, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise CalibError(f"{error.full_key} has no value: {first_line(error)}") from None
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def typed_overrides(hydra_config: Any) -> list[str]:
    """A job's overrides as they were given, with interpolations and escapes left in."""
    return [str(item) for item in OmegaConf.to_container(hydra_config.overrides.task) or ()]


def options_of(group: str, own: Path | None = None) -> dict[str, str]:
    """Each YAML file of a group, with its opening comment. `own` is the user's --config-dir."""
    found = {}
    roots = [files(package) for package in (*registry.config_packages(), _PACKAGE)]
    for folder in (root / group for root in (own, *roots) if root):
        for file in folder.iterdir() if folder.is_dir() else ():
            if file.name.endswith(".yaml") and not file.name.startswith("."):
                text = file.read_bytes().decode("utf-8-sig", "replace")
                comment = re.search(r"^# (?!@)([^\r\n]*)", text, re.MULTILINE)
                found[file.name.removesuffix(".yaml")] = comment[1] if comment else ""
    return dict(sorted(found.items()))


def _help(config_name: str, overrides: Sequence[str], folder: Path | None) -> str:
    """Hydra's own takes half a second longer, because it copies every config for each group."""
    with composing():
        config = compose(config_name, [*overrides, *_searching(folder)])
    lines = [f"{group}: {', '.join(options_of(group, folder))}\n" for group in _GROUPS]
    values = {"GROUPS": "".join(lines), "CONFIG": OmegaConf.to_yaml(plain(config))}
    return Template(config.hydra.help.template).substitute(values)


def _searching(folder: Path | None) -> list[str]:
    return [f"hydra.searchpath=[{as_text(f'file://{folder}')}]"] if folder else []


def check_config_dir(folder: Path) -> None:
    """Hydra searches the built-in files first, and ignores a namesake without a word."""
    if not folder.is_dir():
        raise CalibError(f"--config-dir {folder} is not a folder. Correct the path.")
    for file in sorted(folder.glob("*/*.yaml")):
        if file.stem in options_of(file.parent.name):
            raise CalibError(
                f"{file} has the name of a built-in option, and would be ignored. Rename it; "
                f"`defaults: [{file.stem}]` in it extends the built-in one."
            )


@contextmanager
def _explained(config_name: str, overrides: Sequence[str], folder: Path | None) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group == "hydra/launcher":
            hint = "In a clone of calib, run: pip install '.[launchers]'"
        else:
            hint = suggest(option, error.options or ())
        raise CalibError(f"There is no {group or 'config'} '{option}'. {hint}") from None
    except OverrideParseException as error:
        if "=" not in error.override:
            raise CalibError(
                f"'{error.override}' is not KEY=VALUE. A command, such as quantize, goes first, "
                "and its set is given as set=SET."
            ) from None
        raise CalibError(
            f"Cannot read '{error.override}'. Write KEY=VALUE, with inner quotes around a value "
            "that has special characters: \"key='a=b'\"."
        ) from None
    except _CONFIG_ERRORS as error:
        if unknown := re.match(r"Could not override '(.+?)'", str(error)):
            hint = suggest(unknown[1], _known_keys(config_name, overrides, folder))
            raise CalibError(f"Unknown key '{unknown[1]}'. {hint}") from None
        if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", str(error)):
            raise CalibError(
                f"{ambiguous[1]} lists several values. Add -m to sweep them, "
                "or put a list in brackets: 'key=[a,b]'."
            ) from None
        cause = f" {error.__cause__}" if error.__cause__ else ""
        raise CalibError(f"The configuration is not valid: {error}{cause}") from None
    except ValueError as error:
        frames = traceback.extract_tb(error.__traceback__)
        if not any(frame.name == "load_configuration" for frame in frames):
            raise
        raise CalibError(
            f"A YAML file is not valid: {first_line(error)} "
            "Save it as UTF-8, and write its defaults as a list: `defaults: [rlds]`."
        ) from None


def _known_keys(config_name: str, overrides: Sequence[str], folder: Path | None) -> list[str]:
    """The keys that exist with the chosen groups; in a sweep, with the first choice of each."""
    chosen = [item.split(",")[0] for item in overrides if item.split("=")[0].lstrip("+") in _GROUPS]
    chosen += _searching(folder)
    for attempt in (chosen, []):
        with suppress(*_CONFIG_ERRORS), composing():
            return list(_keys(OmegaConf.to_container(hydra.compose(config_name, attempt)), ""))
    return []


def _keys(node: object, prefix: str) -> Iterator[str]:
    for key, value in node.items() if isinstance(node, Mapping) else ():
        yield f"{prefix}{key}"
        yield from _keys(value, f"{prefix}{key}.")
