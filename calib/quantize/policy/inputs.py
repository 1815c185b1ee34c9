"""The checkpoint and its two sets of observations: given, or built and cached."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.processor import Processor
from calib.job.runner import JobResult, run
from calib.job.settings import Settings
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model, resolve_model
from calib.quantize.inputs import open_intact, recorded_model, unseen_frames
from calib.quantize.settings import QuantizeSettings
from calib.sets.calibration_set import CalibrationSet


@dataclass(frozen=True)
class Sources:
    config: dict[str, Any]
    """The `model` group, with every choice made that the data could make."""
    calibration: CalibrationSet | None
    holdout: CalibrationSet | None
    counts: tuple[int, int]
    """How many frames each of the two sets has. A dry run knows that without building them."""
    unseen: Sequence[int]
    """The indices of the holdout's frames that the report is measured on."""


def open_sources(settings: QuantizeSettings) -> Sources:
    config = _pinned(settings.model) if settings.model.get("checkpoint") else settings.model
    if settings.set is None and not settings.datasets:
        raise CalibError(
            "There is nothing to calibrate on. Add dataset.path=FOLDER, or a ready set as set=SET."
        )
    sets = [_given(location) if location else None for location in (settings.set, settings.holdout)]
    counts = [len(samples or ()) for samples in sets]
    if sets[0] is not None:
        config = _pinned(_completed(config, _recorded(sets[0])))
    samplers: tuple[dict[str, Any], ...]
    samplers = ({"part": "calibration"}, {"part": "holdout", "frames": settings.holdout_frames})
    for side, is_built in enumerate((settings.set is None, settings.builds_holdout)):
        if is_built:
            built = _built(settings, config, samplers[side] if settings.builds_holdout else {})
            sets[side], counts[side] = built.samples, len(built.job.plan)
            config = _completed(resolve_model(config), built.job.model.options.model_dump())
    calibration, holdout = sets
    for samples in filter(None, sets):
        for message in samples.record.provenance.warnings:
            warn(message)
    unseen = unseen_frames(calibration, holdout) if calibration and holdout else ()
    if calibration and (configs := list(_by_dataset(config, calibration).values())):
        config = {k: v for k, v in configs[0].items() if all(other[k] == v for other in configs)}
    return Sources(config, calibration, holdout, (counts[0], len(unseen) or counts[1]), unseen)


def named_model(settings: QuantizeSettings) -> dict[str, Any]:
    """The `model` group, as far as it is known before any set is built."""
    config = settings.model
    config = resolve_model(config) if config.get("checkpoint") or not settings.set else config
    return _completed(config, _recorded(_given(settings.set))) if settings.set else config


def processors(config: Mapping[str, Any], samples: CalibrationSet) -> dict[str, Processor]:
    """A processor for each dataset of a set, since a checkpoint may have statistics for each."""
    found = {
        name: open_model(own).deployed_processor()
        for name, own in _by_dataset(config, samples).items()
    }
    for processor in found.values():
        processor.require_complete()
    return found


def _by_dataset(config: Mapping[str, Any], samples: CalibrationSet) -> dict[str, dict[str, Any]]:
    """For each dataset of a set, the `model` group with the choices that this dataset made."""
    config = resolve_model(config)
    known = registry.find("model", config["plugin"]).options_class().model_fields
    return {
        dataset.name: _completed(
            dict.fromkeys(known.keys() & dataset.choices.keys()) | config, dataset.choices
        )
        for dataset in samples.record.provenance.datasets
    }


def _completed(config: Mapping[str, Any], made_with: Mapping[str, Any]) -> dict[str, Any]:
    """`config`, with the options that the user left open taken from those that made a set."""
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
    """`config`, pinned to the checkpoint's own statistics, which its compact policy will carry."""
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
    samples = open_intact(location)
    if samples.content != "observations":
        raise CalibError(
            f"{samples.name} holds {samples.content}, and a whole policy is quantized on "
            "observations. Make the set with content=observations, or give dataset.path=FOLDER."
        )
    return samples


def _recorded(samples: CalibrationSet) -> dict[str, Any]:
    made = samples.record.provenance.model
    assert made is not None and made.checkpoint is not None
    base = {"base": made.base.location} if made.base and made.options.get("base") else {}
    return {key: value for key, value in recorded_model(made).items() if key != "statistics"} | base


def _built(
    settings: QuantizeSettings, model: Mapping[str, Any], changes: Mapping[str, Any]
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
        output_dir=str(settings.cache),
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
