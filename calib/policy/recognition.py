"""Tells the model from a checkpoint's files."""

from collections.abc import Mapping
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.paths import user_path
from calib.files.checkpoint import Checkpoint
from calib.files.compact import MANIFEST, read_manifest
from calib.files.model_folders import usual_folder
from calib.policy.model import PolicyModel


class UnknownModelError(CalibError):
    """No model recognises what is at a location."""


def open_model(config: Mapping[str, Any]) -> PolicyModel:
    """The policy that the `model` group describes, with no weights loaded."""
    config = resolve_model(config)
    model_class, options = registry.parse("model", config)
    if not issubclass(model_class, PolicyModel):
        raise CalibError(
            f"model={config['plugin']} makes sets, and is not a policy that can be run. "
            "Give a policy's checkpoint, with model=auto."
        )
    model: PolicyModel = model_class(options)
    return model


def open_original(model: PolicyModel, location: str | None = None) -> PolicyModel:
    """What a compact policy was made from, with the same options, if it is still as it was.
    `location` is where to look, if not where it lay then."""
    assert model.checkpoint.compact is not None
    options, provenance = model.checkpoint.compact.model, model.checkpoint.compact.provenance
    made_from = provenance["checkpoint"]
    revision = None if location else made_from["commit"]
    where = {"checkpoint": location or made_from["location"], "revision": revision}
    base = {"base": model.base.label} if model.base else {}
    original = open_model({**options, **model.options.identity(), **where, **base})
    original.checkpoint.require_same(made_from)
    return original


def resolve_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` group, with `plugin: auto` replaced by the family and what its files imply."""
    if config["plugin"] != "auto":
        return _with_compact_choices(config)
    given = {key: value for key, value in config.items() if value is not None and key != "plugin"}
    if "checkpoint" not in given:
        raise CalibError("model=auto needs a checkpoint. Add model.checkpoint=FOLDER.")
    checkpoint = Checkpoint(str(given["checkpoint"]), given.get("revision"))
    if checkpoint.compact:
        return checkpoint.compact.model | given
    name, family = _recognise(checkpoint)
    return {"plugin": name, **family.defaults_for(checkpoint, given), **given}


def _with_compact_choices(config: Mapping[str, Any]) -> dict[str, Any]:
    """What the options leave open, a compact policy settled when it was made."""
    manifest = user_path(usual_folder(str(config.get("checkpoint")))) / MANIFEST
    settled = read_manifest(manifest).model if manifest.is_file() else {}
    settled = settled if settled.get("plugin") == config["plugin"] else {}
    chosen = {**config, **{k: v for k, v in settled.items() if config.get(k) in (None, "auto")}}
    for key, value in settled.items():
        if value not in (None, "auto") and chosen[key] != value:
            warn(
                f"The compact policy was made with model.{key}={value}, and now gets "
                f"{chosen[key]}. model=auto with no other key runs it as it was made."
            )
    return chosen


def _recognise(checkpoint: Checkpoint) -> tuple[str, type[PolicyModel]]:
    if not checkpoint.has("config.json"):
        raise UnknownModelError(
            f"{checkpoint.label} has no config.json, so it is not a checkpoint. "
            "Point model.checkpoint at the folder that has one."
        )
    classes = {name: registry.find("model", name) for name in registry.names("model")}
    families = {name: found for name, found in classes.items() if issubclass(found, PolicyModel)}
    fitting = [name for name, family in families.items() if checkpoint.type in family.types]
    if len(fitting) > 1:
        raise CalibError(
            f"Several models read {checkpoint.label}: {', '.join(fitting)}. "
            f"Choose one, as in model={fitting[0]}."
        )
    if not fitting:
        raise UnknownModelError(
            f"{checkpoint.label} is a '{checkpoint.type}' checkpoint, which no model reads. Use "
            f"one of {', '.join(families)}, or add a plugin (docs/plugins.md)."
        )
    return fitting[0], families[fitting[0]]
