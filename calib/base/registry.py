"""Finds plugins by entry point, and imports each only when it is used."""

import tomllib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from calib.base.errors import CalibError, suggest
from calib.base.installs import explaining_a_missing_library
from calib.base.version import DISTRIBUTION

if TYPE_CHECKING:
    from calib.base.options import Options

Group = Literal[
    "model", "dataset", "sampler", "format", "executor", "simulator", "method", "target"
]
GROUPS: tuple[Group, ...] = ("model", "dataset", "sampler", "format", "executor")
"""The groups that build a set."""
ALL_GROUPS: tuple[Group, ...] = (*GROUPS, "simulator", "method")


@cache
def _entries() -> list[EntryPoint]:
    """The entry points are read on first use, so that a launcher's worker reads them too."""
    installed, checkout = entry_points(), _checkout_entries()
    groups = sorted(group for group in installed.groups if group.startswith("calib."))
    found = [entry for group in groups for entry in installed.select(group=group)]
    if checkout:  # What was recorded of calib when it was installed may be out of date.
        found = [entry for entry in found if not entry.dist or entry.dist.name != DISTRIBUTION]
    return [*checkout, *found]


def _checkout_entries() -> list[EntryPoint]:
    """In a checkout that was never installed, only pyproject.toml lists the built-in plugins."""
    path = Path(__file__).parents[2] / "pyproject.toml"
    project = tomllib.loads(path.read_text("utf-8")).get("project", {}) if path.is_file() else {}
    if project.get("name") != DISTRIBUTION:
        return []
    return [
        EntryPoint(name, target, group)
        for group, entries in project["entry-points"].items()
        for name, target in entries.items()
    ]


def names(group: Group) -> list[str]:
    return sorted({entry.name for entry in _entries() if entry.group == f"calib.{group}s"})


def config_packages() -> list[str]:
    """The packages in which third-party plugins keep their YAML files."""
    return sorted({entry.value for entry in _entries() if entry.group == "calib.configs"})


def find(group: Group, name: str) -> Any:
    """The class registered under `name`."""
    from calib.base.options import Plugin  # Listing the plugins does not wait for pydantic.

    found = {e.value: e for e in _entries() if (e.group, e.name) == (f"calib.{group}s", name)}
    if not found:
        raise CalibError(f"There is no {group} plugin '{name}'. {suggest(name, names(group))}")
    if len(found) > 1:
        raise CalibError(
            f"The {group} '{name}' is registered by {' and '.join(found)}. Uninstall one of them."
        )
    (entry,) = found.values()
    try:
        with explaining_a_missing_library():
            plugin = entry.load()
    except ImportError as error:  # Anything else is a bug, whose traceback its author needs.
        raise CalibError(
            f"The {group} plugin '{name}' ({entry.value}) failed to import: {error!r}. "
            "Install what it needs, or uninstall it."
        ) from error
    if not (isinstance(plugin, type) and issubclass(plugin, Plugin)):
        raise CalibError(f"{entry.value} must be a subclass of calib's {group} contract.")
    return plugin


def parse(group: Group, config: Mapping[str, Any]) -> tuple[Any, "Options"]:
    """The class that `config["plugin"]` names, and the rest of `config` as its options."""
    plugin = find(group, config["plugin"])
    values = {key: value for key, value in config.items() if key != "plugin"}
    return plugin, plugin.options_class().parse(values, group)


def build(group: Group, config: Mapping[str, Any]) -> Any:
    plugin, options = parse(group, config)
    return plugin(options)
