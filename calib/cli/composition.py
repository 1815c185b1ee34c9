"""Composes a configuration with the plugins' files in reach, and explains what cannot be."""

import re
import shlex
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import Any, Self

import hydra
import yaml
from hydra.conf import HydraConf
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.global_hydra import GlobalHydra
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from hydra.plugins.search_path_plugin import SearchPathPlugin
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from calib.base import registry
from calib.base.errors import CalibError, first_line, install_command, suggest
from calib.base.terminal import show_log
from calib.cli.overrides import as_overrides, as_text, exists, key_of, values_of
from calib.files.fingerprints import fingerprint
from calib.files.publishing import output_folder
from calib.tracking.runs import WANDB_SCHEME

PACKAGE = "calib.conf"
NOT_RECORDED = ("output_dir", "overwrite", "dry_run", "threads", "executor", "wandb", "hydra")
"""Keys that do not say what is made. A set does not record them, so equal sets stay equal."""
GROUPS = (*registry.ALL_GROUPS, "experiment")
_LOCATIONS = {"model": "model.checkpoint", "dataset": "dataset.path"}
_CONFIG_ERRORS = (HydraException, OmegaConfBaseException, yaml.YAMLError)
_DEFAULTS = {"model": "smolvlm", "dataset": "demo"}

# The robot's install may have Hydra 1.4, which warns users of what calib must change for 1.5.
warnings.filterwarnings("ignore", "The version_base parameter", module=r"calib\.")
warnings.filterwarnings("ignore", r"hydra\.utils\.instantiate\(\) resolved _target_='calib\.")


@dataclass(frozen=True)
class Request:
    """One job as it was asked for, with nothing of Hydra left in it."""

    config: dict[str, Any]
    choices: dict[str, Any]
    """The option chosen in each group."""
    overrides: list[str]
    config_dir: Path | None
    sweep: str | None
    varied: list[str]
    """The overrides that set this job apart from the others of its sweep."""

    @classmethod
    def of(cls, config: DictConfig, launch: HydraConf, swept: Collection[str] = ()) -> Self:
        """`swept` are the keys that the command line gives several values."""
        own = [Path(s.path) for s in launch.runtime.config_sources if s.provider == "command-line"]
        choices, overrides = dict(launch.runtime.choices), typed_overrides(launch)
        swept = {*swept, *map(key_of, launch.sweeper.get("params") or ())}
        varied = [item for item in overrides if key_of(item) in swept]
        folder = own[0] if own else None
        return cls(plain(config), choices, overrides, folder, sweep_name(launch), varied)

    def folder_apart(self, output_dir: str | None, unhashed: Collection[str]) -> str | None:
        """A result's folder is named after its hash. Jobs of a sweep that differ in keys outside
        that hash get different subfolders, or each would replace the report of the one before."""
        groups = {item: key_of(item).partition(".")[0] for item in self.varied}
        if not (own := {item: key for item, key in groups.items() if key in unhashed}):
            return output_dir
        name = "_".join(sorted(set(own.values())))
        return str(output_folder(output_dir, True, name, fingerprint(sorted(own))))

    def command(self, *name: str) -> str:
        """A command line that gives the same result."""
        flags = ["--config-dir", str(self.config_dir)] if self.config_dir else []
        kept = (o for o in self.overrides if key_of(o).partition(".")[0] not in NOT_RECORDED)
        return shlex.join(["python", "-m", "calib", *name, *flags, *kept])


class PluginConfigs(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for package in registry.config_packages():
            search_path.append(package, f"pkg://{package}")


def compose_request(
    config_name: str, overrides: Sequence[str], keys: Mapping[str, Any] | None = None
) -> Request:
    """The job that a call from Python asks for."""
    show_log()
    config = compose(
        config_name, with_readers(config_name, as_overrides(overrides, keys or {}), None)
    )
    return Request.of(config, config.hydra)


@contextmanager
def composing() -> Iterator[None]:
    """Set Hydra up for calib. A program that uses Hydra itself gets its own set-up back."""
    outer = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    Plugins.instance().register(PluginConfigs)
    try:
        with hydra.initialize_config_module(PACKAGE, version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = outer


def compose(config_name: str, overrides: Sequence[str], folder: Path | None = None) -> DictConfig:
    """The configuration, with Hydra's own node. `folder` is the user's --config-dir."""
    with composing(), explained(overrides):
        arguments = [*overrides, *_searching(folder)]
        return hydra.compose(config_name, arguments, return_hydra_config=True)


def plain(config: DictConfig, *, complete: bool = True) -> dict[str, Any]:
    """A configuration as dictionaries and lists, with interpolations resolved."""
    own = OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])
    try:
        values = OmegaConf.to_container(own, resolve=True, throw_on_missing=complete)
    except OmegaConfBaseException as error:
        raise CalibError(f"{error.full_key} has no value: {first_line(error)}") from None
    assert isinstance(values, dict)
    return {str(key): value for key, value in values.items()}


def typed_overrides(launch: HydraConf) -> list[str]:
    """A job's overrides as they were given, with interpolations and escapes left in."""
    return [str(item) for item in OmegaConf.to_container(launch.overrides.task) or ()]


def sweep_name(launch: HydraConf) -> str | None:
    """The name that all jobs of a sweep share, under any launcher; None outside a sweep."""
    return Path(launch.sweep.dir).name if launch.mode == RunMode.MULTIRUN else None


def options_of(
    group: str, own: Path | None = None, groups: Collection[str] = GROUPS
) -> dict[str, str]:
    """Each YAML file of a group, with its opening comment. `own` is the user's --config-dir.

    `groups` are a command's. An option that chooses for any other group cannot be used with it.
    """
    found = {}
    for folder in (root / group for root in _roots(own)):
        for file in folder.iterdir() if folder.is_dir() else ():
            if file.name.endswith(".yaml") and not file.name.startswith("."):
                comment = re.search(r"^# (?!@)([^\r\n]*)", text := _text(file), re.MULTILINE)
                if set(re.findall(r"override /(\w+):", text)) <= set(groups):
                    found[file.name.removesuffix(".yaml")] = comment[1] if comment else ""
    return dict(sorted(found.items()))


def files_used(
    config_name: str, overrides: Sequence[str], folder: Path | None
) -> Iterator[tuple[str, str]]:
    """The key that each file of a configuration is merged under, and its text, in order."""
    with composing():
        loader = GlobalHydra.instance().config_loader()
        arguments = [*overrides, *_searching(folder)]
        used = loader.compute_defaults_list(config_name, arguments, RunMode.RUN).defaults
    for default in used:
        for file in (root / f"{default.config_path}.yaml" for root in _roots(folder)):
            if file.is_file():
                yield default.package or "", _text(file)


def _roots(own: Path | None) -> list[Traversable]:
    return [*([own] if own else []), *map(files, (*registry.config_packages(), PACKAGE))]


def _text(file: Traversable) -> str:
    return file.read_bytes().decode("utf-8-sig", "replace")


def _searching(folder: Path | None) -> list[str]:
    return [f"hydra.searchpath=[{as_text(f'file://{folder}')}]"] if folder else []


def check_config_dir(folder: Path) -> None:
    """Refuse a file that is named like a built-in one, which Hydra would silently prefer."""
    if not folder.is_dir():
        raise CalibError(f"--config-dir {folder} is not a folder. Correct the path.")
    for file in sorted(folder.glob("*/*.yaml")):
        if file.stem in options_of(file.parent.name):
            raise CalibError(
                f"{file} has the name of a built-in option, and would be ignored. Rename it; "
                f"`defaults: [{file.stem}]` in it extends the built-in one."
            )


@contextmanager
def explained(overrides: Sequence[str]) -> Iterator[None]:
    """Turn Hydra's errors into messages that name the fix."""
    try:
        yield
    except MissingConfigException as error:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if (top := group.partition("/")[0]) in _LOCATIONS and group != top:
            raise CalibError(
                f"{top}= takes an option of `calib list`, or a folder that exists. "
                f"For another location, write {top}=auto {_LOCATIONS[top]}=PATH."
            ) from None
        if group == "hydra/launcher":
            hint = f"Run: {install_command('launchers')}"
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
            raise CalibError(_unknown_key(unknown[1], error.__cause__, overrides)) from None
        if unfit := re.match(r"In '(\w+)/(.+?)': Could not override 'format'", str(error)):
            raise CalibError(
                f"{unfit[1]}={unfit[2]} only makes sets. --help lists the options of this command."
            ) from None
        if ambiguous := re.match(r"Ambiguous value for argument '(.+)'", str(error)):
            is_number = re.search(r"=\d+(,\d+)+[A-Za-z]*$", ambiguous[1])
            raise CalibError(
                f"{ambiguous[1]} lists several values. Add -m to sweep them, "
                "or put a list in brackets: 'key=[a,b]'."
                + (" Write one number with no comma, such as 1.5 or 1500." if is_number else "")
            ) from None
        cause = f" {error.__cause__}" if error.__cause__ else ""
        raise CalibError(f"The configuration is not valid: {error}{cause}") from None
    except ValueError as error:
        raise CalibError(
            f"The configuration is not valid: {first_line(error)} Save YAML files as UTF-8, "
            "and write their defaults as a list: `defaults: [OPTION]`."
        ) from None


def _unknown_key(key: str, cause: BaseException | None, overrides: Sequence[str]) -> str:
    """OmegaConf's error holds the node that lacks the key, and so the keys that it does have."""
    node = getattr(cause, "parent_node", None)
    values = OmegaConf.to_container(node) if isinstance(node, DictConfig) else None
    if not isinstance(values, dict):
        return f"Unknown key '{key}'. --help lists the keys."
    group: Any
    group, _, name = str(getattr(cause, "full_key", key)).rpartition(".")
    hint = suggest(key, _keys(values, f"{group}." if group else ""))
    if group not in registry.ALL_GROUPS:
        return f"Unknown key '{key}'. {hint}"
    if any(item.startswith(f"{group}=") and "," in item for item in overrides):
        return (
            f"Not every {group} has the key '{key}'. A sweep over {group} takes only the keys "
            f"that its options share with the default one. {hint}"
        )
    plugin = str(values.get("plugin"))
    is_installed = plugin in registry.names(group)
    if is_installed and name in registry.find(group, plugin).options_class().model_fields:
        base = {"dataset": "auto", "sampler": "stratified"}.get(group)
        return (
            f"The plugin {plugin} takes {key}, but its YAML file does not list it. "
            f"Write +{key}=VALUE, or add the key to that file"
            + (f"; `defaults: [{base}]` there adds the usual ones." if base else ".")
        )
    return f"{group}={plugin} has no key '{key}'. {hint}"


def _keys(node: object, prefix: str) -> Iterator[str]:
    for key, value in node.items() if isinstance(node, Mapping) else ():
        if key != "hydra":
            yield f"{prefix}{key}"
            yield from _keys(value, f"{prefix}{key}.")


def with_readers(config_name: str, arguments: Sequence[str], folder: Path | None) -> list[str]:
    """`dataset=FOLDER`, or `dataset.path=FOLDER` alone, means `dataset=auto`; likewise a model."""
    spelled = _spelled_out(arguments, folder)
    given = {key: value for key, _, value in (item.partition("=") for item in spelled)}
    alone = [g for g, key in _LOCATIONS.items() if g not in given and _paths(given, key)]
    if config_name != "config" or any(item.startswith(("--config-", "-c")) for item in spelled):
        return spelled
    if "model" in alone and all(
        _suits_default(c, given) for c in _paths(given, "model.checkpoint")
    ):
        alone.remove("model")
    for other in {"model", "dataset", "experiment"} & given.keys() if alone else ():
        for option in values_of(given[other]):  # An option may choose for the other groups.
            if option in options_of(other, folder):
                chosen = compose(config_name, [f"{other}={option}"], folder).hydra.runtime.choices
                alone = [group for group in alone if chosen[group] == _DEFAULTS[group]]
    first = next((n for n, item in enumerate(spelled) if "=" in item and item[0] != "-"), 0)
    return [*spelled[:first], *(f"{group}=auto" for group in alone), *spelled[first:]]


def _spelled_out(arguments: Sequence[str], folder: Path | None) -> list[str]:
    """`dataset=FOLDER` means `dataset=auto dataset.path=FOLDER`, unless an option has that name."""
    spelled = []
    for argument in arguments:
        group, _, value = argument.partition("=")
        values = values_of(value) if group in _LOCATIONS else []
        if values and all(exists(v) and v not in options_of(group, folder) for v in values):
            spelled += [f"{group}=auto", f"{_LOCATIONS[group]}={','.join(map(as_text, values))}"]
        else:
            spelled.append(argument)
    return spelled


def _paths(given: dict[str, str], key: str) -> list[str]:
    return values_of(given.get(key, ""))


def _suits_default(location: str, given: dict[str, str]) -> bool:
    """Whether the default model reads a checkpoint. A faulty one is left for the job to explain."""
    from calib.files.checkpoint import Checkpoint

    if location.startswith(WANDB_SCHEME):
        return False
    try:
        found = Checkpoint(location, next(iter(_paths(given, "model.revision")), None)).type
    except CalibError:
        return True
    return found is None or found in registry.find("model", _DEFAULTS["model"]).types
