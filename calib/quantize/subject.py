"""The sets, and the language model that they were made for, checked against each other."""

from dataclasses import dataclass
from typing import Any

import calib
from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.runtime import resolve_device
from calib.contracts.language_model import LanguageModel
from calib.contracts.model import Model
from calib.files.fingerprints import fingerprint
from calib.quantize.settings import QuantizeSettings
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import differences, shared_episodes
from calib.sets.verify import require_intact


@dataclass(frozen=True)
class Subject:
    samples: CalibrationSet
    holdout: CalibrationSet | None
    language_model: LanguageModel
    model_hash: str
    set_hash: str


def open_subject(settings: QuantizeSettings) -> Subject:
    if settings.set is None:
        raise CalibError("Name the calibration set: calib quantize set=SET.")
    samples = _open(settings.set, settings)
    holdout = _open(settings.holdout, settings) if settings.holdout else None
    if holdout is not None:
        _check_holdout(samples, holdout)
    model = _model(samples, settings)
    assert model.checkpoint is not None
    described = [
        checkpoint.describe() for checkpoint in (model.checkpoint, model.base) if checkpoint
    ]
    language_model = model.language_model(resolve_device(settings.device))
    if language_model.config.hidden_size != samples.metadata["hidden_dim"]:
        raise CalibError(
            f"The set's rows have width {samples.metadata['hidden_dim']}, and "
            f"{model.checkpoint.label} has {language_model.config.hidden_size}. "
            "Give the set's own checkpoint as checkpoint=PATH."
        )
    model_hash = fingerprint(
        calib.__version__, [(d["fingerprint"], d["commit"]) for d in described]
    )
    return Subject(samples, holdout, language_model, model_hash, samples.fingerprint())


def _open(location: str, settings: QuantizeSettings) -> CalibrationSet:
    samples = calib.load(location, settings.attention)
    samples.require_replayable()
    if samples.metadata_path:
        require_intact(samples.metadata_path)
    return samples


def _check_holdout(samples: CalibrationSet, holdout: CalibrationSet) -> None:
    if found := differences(samples, holdout):
        raise CalibError(
            f"The holdout was not made like the set ({'; '.join(found)}). "
            "Make both with one command, changing only sampler.part."
        )
    if not (samples.provenance.get("datasets") and holdout.provenance.get("datasets")):
        warn("These sets do not record their episodes, so the holdout may overlap with the set.")
    elif shared := shared_episodes(samples, holdout):
        warn(
            f"The holdout shares {shared} episodes with the set, judged by their content, so the "
            "errors look smaller than they are. Make the two sets with sampler.part."
        )


def _model(samples: CalibrationSet, settings: QuantizeSettings) -> Model:
    made = samples.provenance.get("model")
    if made is None:
        return _model_of_bare_set(samples, settings)
    config: dict[str, Any] = {**made["options"], "plugin": made["plugin"]}
    recorded = made["checkpoint"]
    config["checkpoint"] = settings.checkpoint or recorded["location"]
    config["revision"] = (
        recorded["commit"] if config["checkpoint"] == recorded["location"] else None
    )
    if made["base"]:
        config["base"] = settings.base or made["base"]["location"]
    try:
        model: Model = registry.build("model", config)
    except CalibError as error:
        hint = "If the set's checkpoint has moved, give it to calib quantize as checkpoint=PATH."
        raise CalibError(f"{error}\n{hint}") from None
    for checkpoint, described in ((model.checkpoint, recorded), (model.base, made["base"])):
        if checkpoint and described:
            checkpoint.require_same(described)
    return model


def _model_of_bare_set(samples: CalibrationSet, settings: QuantizeSettings) -> Model:
    if settings.checkpoint is None:
        raise CalibError(
            f"{samples.name} does not record its checkpoint. Give it as checkpoint=PATH."
        )
    warn(f"{samples.name} has no fingerprints, so it cannot be checked against the checkpoint.")
    model: Model = registry.build("model", {"plugin": "openvla", "checkpoint": settings.checkpoint})
    return model
