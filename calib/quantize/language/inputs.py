"""The sets, and the language model that they were made for, checked against each other."""

from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.version import __version__
from calib.contracts.model import Model
from calib.contracts.sample import Attention
from calib.files.code import fingerprint_code
from calib.files.descriptions import recorded_adapter_base
from calib.files.fingerprints import fingerprint
from calib.policy.language_model import LanguageModel
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import differences
from calib.sets.verify import require_intact
from calib.tracking.artifacts import load_set


def open_set(location: str, attention: Attention | None) -> CalibrationSet:
    samples = load_set(location, attention)
    samples.require_replayable()
    if samples.metadata_path:
        require_intact(samples.metadata_path)
    return samples


def open_holdout(location: str, samples: CalibrationSet) -> CalibrationSet:
    holdout = open_set(location, samples.attention)
    if found := differences(samples, holdout):
        raise CalibError(
            f"The holdout was not made like the set ({'; '.join(found)}). "
            "Make both with one command, changing only sampler.part."
        )
    if not (samples.provenance.get("datasets") and holdout.provenance.get("datasets")):
        warn("These sets do not record their episodes, so the holdout may overlap with the set.")
    return holdout


def open_language_model(
    samples: CalibrationSet, checkpoint: str | None, base: str | None, device: str
) -> tuple[LanguageModel, str]:
    """The set's language model, and a hash of its weights, options and code.

    The locations replace the recorded ones.
    """
    made = samples.provenance.get("model")
    model = _recorded_model(made, checkpoint, base) if made else _given_model(samples, checkpoint)
    if not isinstance(model, PolicyModel):
        raise CalibError("This model has no language model, so there is nothing to quantize.")
    language_model = model.language_model(device)
    if language_model.config.hidden_size != samples.metadata["hidden_dim"]:
        raise CalibError(
            f"The set's rows have width {samples.metadata['hidden_dim']}, and the checkpoint's "
            f"have {language_model.config.hidden_size}. Give the set's own as checkpoint=PATH."
        )
    described = [files.describe() for files in (model.checkpoint, model.base) if files]
    identity = [(files["fingerprint"], files["commit"]) for files in described]
    how = [__version__, fingerprint_code(type(model)), model.options.identity()]
    return language_model, fingerprint(how, identity or made)


def _recorded_model(made: dict[str, Any], checkpoint: str | None, base: str | None) -> Model:
    config: dict[str, Any] = {**made["options"], "plugin": made["plugin"]}
    if recorded := made["checkpoint"]:
        config["checkpoint"] = checkpoint or recorded["location"]
        has_moved = config["checkpoint"] != recorded["location"]
        config["revision"] = None if has_moved else recorded["commit"]
        if "adapter_base" in config and (adapted := recorded_adapter_base(recorded)):
            config["adapter_base"] = adapted  # With its commit, if it is on the hub.
    if recorded_base := made["base"]:
        pinned = "@".join(filter(None, [recorded_base["location"], recorded_base["commit"]]))
        config["base"] = base or pinned
    try:
        model: Model = registry.build("model", config)
    except CalibError as error:
        hint = "If the set's checkpoint has moved, give it to calib quantize as checkpoint=PATH."
        raise CalibError(f"{error}\n{hint}") from None
    for files, described in ((model.checkpoint, recorded), (model.base, recorded_base)):
        if files and described:
            files.require_same(described)
    return model


def _given_model(samples: CalibrationSet, checkpoint: str | None) -> Model:
    """A bare `.bin` has the layout of the original script, unless its attention is causal."""
    if checkpoint is None:
        raise CalibError(
            f"{samples.name} does not record its checkpoint. Give it as checkpoint=PATH."
        )
    warn(f"{samples.name} has no fingerprints, so it cannot be checked against the checkpoint.")
    layout = "autoregressive" if samples.attention == "causal" else "oft"
    return open_model({"plugin": "auto", "checkpoint": checkpoint, "layout": layout})
