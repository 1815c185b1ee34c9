"""The checkpoint and its two sets of observations: given, or built and cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.processor import Processor
from calib.job.runner import JobResult, run
from calib.job.settings import Settings
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model, resolve_model
from calib.quantize.holdout import unseen_frames
from calib.quantize.settings import QuantizeSettings
from calib.sets.calibration_set import CalibrationSet
from calib.sets.verify import require_intact
from calib.tracking.artifacts import load_set


@dataclass(frozen=True)
class Sources:
    config: dict[str, Any]
    """The `model` group, with every choice made that the data could make."""
    calibration: CalibrationSet | None
    holdout: CalibrationSet | None
    counts: tuple[int, int]
    """Their frames. A dry run knows these, and builds no set."""
    unseen: Sequence[int]
    """The holdout's frames that are measured on."""


def open_sources(settings: QuantizeSettings, cache: Path) -> Sources:
    config = _pinned(settings.model) if settings.model.get("checkpoint") else settings.model
    if settings.set is None and not settings.datasets:
        raise CalibError(
            "There is nothing to calibrate on. Add dataset.path=FOLDER, or a ready set as set=SET."
        )
    wants_holdout = settings.holdout is None and settings.datasets and settings.holdout_frames
    sets = [_given(location) if location else None for location in (settings.set, settings.holdout)]
    counts = [len(samples or ()) for samples in sets]
    if sets[0] is not None:
        config = _pinned(_completed(config, _recorded(sets[0])))
    sides: list[tuple[int, object, dict[str, Any]]] = [
        (0, settings.set is None, {"part": "calibration"} if wants_holdout else {}),
        (1, wants_holdout, {"part": "holdout", "frames": settings.holdout_frames}),
    ]
    for side, changes in ((side, changes) for side, is_wanted, changes in sides if is_wanted):
        outcome = _built(settings, config, changes, cache)
        sets[side], counts[side] = outcome.samples, len(outcome.job.plan)
        config = _completed(resolve_model(config), outcome.job.model.options.model_dump())
    calibration, holdout = sets
    for samples in filter(None, sets):
        for message in samples.record.provenance.warnings:
            warn(message)
    unseen = unseen_frames(calibration, holdout) if calibration and holdout else ()
    counts[1] = len(unseen) or counts[1]
    if calibration and len(choices := _choices(config, calibration).values()) >= 1:
        first = next(iter(choices))
        config = {k: v for k, v in first.items() if all(other[k] == v for other in choices)}
    return Sources(config, calibration, holdout, (counts[0], counts[1]), unseen)


def named_model(settings: QuantizeSettings) -> dict[str, Any]:
    """The `model` group, as far as it is known before any set is built."""
    config = settings.model
    config = resolve_model(config) if config.get("checkpoint") or not settings.set else config
    return _completed(config, _recorded(_given(settings.set))) if settings.set else config


def processors(config: Mapping[str, Any], samples: CalibrationSet) -> dict[str, Processor]:
    """For each dataset of a set, since a checkpoint may have statistics for each."""
    found = {
        name: open_model(own).deployed_processor()
        for name, own in _choices(config, samples).items()
    }
    for processor in found.values():
        processor.require_complete()
    return found


def _choices(config: Mapping[str, Any], samples: CalibrationSet) -> dict[str, dict[str, Any]]:
    config = resolve_model(config)
    known = registry.find("model", config["plugin"]).options_class().model_fields
    return {
        dataset.name: _completed(
            dict.fromkeys(known.keys() & dataset.choices.keys()) | config, dataset.choices
        )
        for dataset in samples.record.provenance.datasets
    }


def _completed(config: Mapping[str, Any], made_with: Mapping[str, Any]) -> dict[str, Any]:
    """What the user left open, as a set has it."""
    if config["plugin"] == "auto" and "plugin" in made_with:
        return {**made_with, **{k: v for k, v in config.items() if v is not None and k != "plugin"}}
    if made_with.get("plugin", config["plugin"]) != config["plugin"]:
        return dict(config)
    if config.get("checkpoint") not in (None, made_with.get("checkpoint")):
        of_that_checkpoint = ("revision", "base", "adapter_base")
        made_with = {k: v for k, v in made_with.items() if k not in of_that_checkpoint}
    known = registry.find("model", config["plugin"]).options_class().model_fields
    return {
        **config,
        **{k: v for k, v in made_with.items() if k in known and config.get(k) is None},
    }


def _pinned(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the checkpoint's own statistics, which are the ones that its compact policy carries."""
    config = resolve_model(config)
    model: PolicyModel = open_model(config)
    if model.checkpoint.compact:
        raise CalibError(
            f"{model.checkpoint.label} is quantized already, and rounding it again would only "
            f"add error. Give its original: model.checkpoint={model.original}"
        )
    if "statistics" not in type(model.options).model_fields:
        return config
    if config.get("statistics") == "dataset":
        raise CalibError(
            "A compact policy acts with its checkpoint's own statistics, so it is calibrated "
            "with them too. Leave out model.statistics=dataset."
        )
    model.processor(next(iter(model.robots), None)).require_complete()
    return config | model.implied_options | {"statistics": "checkpoint"}


def _given(location: str) -> CalibrationSet:
    samples = load_set(location)
    if samples.content != "observations":
        raise CalibError(
            f"{samples.name} holds {samples.content}, and a whole policy is quantized on "
            "observations. Make the set with content=observations, or give dataset.path=FOLDER."
        )
    assert samples.metadata_path is not None
    require_intact(samples.metadata_path)
    return samples


def _recorded(samples: CalibrationSet) -> dict[str, Any]:
    made = samples.record.provenance.model
    assert made is not None and made.checkpoint is not None
    where = {"checkpoint": made.checkpoint.location, "revision": made.checkpoint.commit}
    base = {"base": made.base.location} if made.base and made.options.get("base") else {}
    options = {key: value for key, value in made.options.items() if key != "statistics"}
    return {"plugin": made.plugin, **options, **where, **base}


def _built(
    settings: QuantizeSettings, model: Mapping[str, Any], changes: Mapping[str, Any], cache: Path
) -> JobResult:
    is_holdout = changes.get("part") == "holdout"
    job = Settings(
        model=dict(model),
        parts=settings.datasets,
        sampler={**settings.sampler, **changes},
        format={"plugin": "safetensors"},
        executor={"plugin": "local"},
        content="observations",
        name="holdout" if is_holdout else "calibration",
        output_dir=str(cache),
        sweep="quantize",  # Each set then gets a folder of its own.
        seed=settings.seed,
        dry_run=settings.dry_run,
    )
    try:
        return run(job)
    except CalibError as error:
        if not is_holdout:
            raise
        hint = "That was for the holdout. Give one as holdout=SET, or do without: holdout_frames=0."
        raise CalibError(f"{error}\n{hint}") from None
