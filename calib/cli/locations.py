"""A location alone is enough: the option that can read it is chosen for the user."""

from collections.abc import Sequence
from pathlib import Path

from calib.base import registry
from calib.base.errors import CalibError
from calib.cli.composition import LOCATIONS, compose, options_of, spelled_out
from calib.cli.overrides import values_of

_DEFAULTS = {"model": "smolvlm", "dataset": "demo"}


def with_readers(config_name: str, arguments: Sequence[str], folder: Path | None) -> list[str]:
    """`dataset=FOLDER`, or `dataset.path=FOLDER` alone, means `dataset=auto`; likewise a model."""
    spelled = spelled_out(arguments, folder)
    given = {key: value for key, _, value in (item.partition("=") for item in spelled)}
    alone = [g for g, key in LOCATIONS.items() if g not in given and _paths(given, key)]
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


def _paths(given: dict[str, str], key: str) -> list[str]:
    return values_of(given.get(key, ""))


def _suits_default(location: str, given: dict[str, str]) -> bool:
    """Whether the default model reads a checkpoint. A faulty one is left for the job to explain."""
    from calib.files.checkpoint import Checkpoint
    from calib.tracking.options import WANDB_SCHEME

    if location.startswith(WANDB_SCHEME):
        return False
    try:
        found = Checkpoint(location, next(iter(_paths(given, "model.revision")), None)).type
    except CalibError:
        return True
    return found is None or found in registry.find("model", _DEFAULTS["model"]).types
