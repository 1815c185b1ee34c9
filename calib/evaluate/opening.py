"""Opens the policy under test, and its baseline without what was changed in that policy."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import log, recording
from calib.evaluate.provenance import keys_given, provenance_of
from calib.evaluate.settings import EvaluateSettings
from calib.files.checkpoint import Checkpoint
from calib.files.descriptions import recorded_adapter_base
from calib.policy.model import PolicyModel
from calib.policy.recognition import open_model, resolve_model

_NOT_SET = (None, "auto")
_NAMING_THE_POLICY = ("plugin", "checkpoint", "revision")
_OF_ONE_FOLDER = ("adapter_base", "lora_alpha", "ignore")
"""The options that say which weights a folder stands for."""


def open_policies(
    settings: EvaluateSettings, preset: Mapping[str, Any], *, is_loaded: bool = False
) -> tuple[PolicyModel, PolicyModel | None]:
    """`preset` holds the options that a simulator's upstream gives to the models that have them.

    If the policy `is_loaded` already, its baseline is by default its own checkpoint, untouched.
    """
    model = _open(settings.model, preset)
    if is_loaded:
        _require_as_loaded(model, open_model(settings.model))
    if is_loaded and settings.baseline == "auto" and not model.original:
        options = model.options.model_dump()
        where = {"checkpoint": options["checkpoint"], "revision": options.get("revision")}
        baseline: PolicyModel | None = _baseline(settings, where, model, options, preset)
    else:
        baseline = _open_baseline(settings, model, preset)
    if baseline is None and (settings.baseline_model != "auto" or settings.baseline_options):
        raise CalibError(
            "baseline_model and baseline_options say how to open a baseline, and there is none. "
            "Add baseline=PATH."
        )
    if settings.dataset:
        return _with_only_robot(model), baseline and _with_only_robot(baseline)
    return model, baseline


def _open(config: Mapping[str, Any], preset: Mapping[str, Any]) -> PolicyModel:
    """Apply the simulator's options, but for keys that were set, now or at quantizing."""
    model = open_model(config)
    made_with = keys_given(provenance_of(model.checkpoint))
    unset = {
        key: value
        for key, value in preset.items()
        if getattr(model.options, key, value) != value
        and config.get(key) in _NOT_SET
        and f"model.{key}" not in made_with
    }
    return open_model({**config, **unset}) if unset else model


def _require_as_loaded(wanted: PolicyModel, loaded: PolicyModel) -> None:
    """Otherwise the baseline would get an option of the simulator's that the policy lacks."""
    for key, value in wanted.options:
        if (own := getattr(loaded.options, key)) != value:
            raise CalibError(
                f"This simulator runs a policy with {key}={value!r}, and this one was loaded with "
                f"{own!r}. Give load_policy the {key}= that you mean."
            )


def _with_only_robot(model: PolicyModel) -> PolicyModel:
    implied = model.implied_options
    return type(model)(model.options.model_copy(update=implied)) if implied else model


def _open_baseline(
    settings: EvaluateSettings, model: PolicyModel, preset: Mapping[str, Any]
) -> PolicyModel | None:
    is_auto = settings.baseline == "auto"
    if not settings.baseline or (is_auto and not model.original):
        return None
    where = {"checkpoint": settings.baseline}
    if is_auto:
        made_from = provenance_of(model.checkpoint)["checkpoint"]
        where = {"checkpoint": made_from["location"], "revision": made_from["commit"]}
    if model.original and _is_original(where, model):
        return _baseline(settings, where, model, _all_options(model), preset)
    if is_auto:
        log.info(
            "The original, %s, is not at hand or has changed. To compare, add baseline=PATH.",
            model.original,
        )
        return None
    shared = _chosen_options(settings.model, model)
    with about_the_baseline(str(settings.baseline), "cannot be opened"):
        is_same_folder = _checkpoint(where).label == model.checkpoint.label
    if not is_same_folder:
        shared = {key: value for key, value in shared.items() if key not in _OF_ONE_FOLDER}
    baseline = _baseline(settings, where, model, shared, preset)
    if not is_same_folder or type(baseline) is not type(model):
        return baseline
    # The options are all that sets the two apart, so they are what the user wants to judge.
    needed = {*model.options.locations, *_OF_ONE_FOLDER, model.robot_option, "absent_cameras"}
    shared = {key: value for key, value in shared.items() if key in needed}
    return _baseline(settings, where, model, shared, preset)


def _checkpoint(config: Mapping[str, Any]) -> Checkpoint:
    given = {key: config[key] for key in _OF_ONE_FOLDER if config.get(key)}
    return Checkpoint(config["checkpoint"], config.get("revision"), **given)


def _is_original(where: Mapping[str, Any], model: PolicyModel) -> bool:
    made_from = provenance_of(model.checkpoint)["checkpoint"]
    try:
        _checkpoint({**_all_options(model), **where}).require_same(made_from)
    except CalibError:
        return False
    return True


def _all_options(model: PolicyModel) -> dict[str, Any]:
    """A compact policy holds the small files of its base, so its original can read them there."""
    options = model.options.identity() | ({"base": model.base.label} if model.base else {})
    if adapted := recorded_adapter_base(provenance_of(model.checkpoint)["checkpoint"]):
        options["adapter_base"] = getattr(model.options, "adapter_base", None) or adapted
    # Another number of steps is a change to be judged, so the original does not get it.
    return options | {key: None for key in model.step_options if key in options}


def _chosen_options(config: Mapping[str, Any], model: PolicyModel) -> dict[str, Any]:
    """The `model.*` keys that say more than the policy's files do, such as which robot it is."""
    chosen = {k: v for k, v in config.items() if v is not None and k not in _NAMING_THE_POLICY}
    if config["plugin"] == "auto":
        return chosen
    defaults = {key: field.default for key, field in type(model.options).model_fields.items()}
    defaults |= model.defaults_for(model.checkpoint, {})
    return {key: value for key, value in chosen.items() if value != defaults.get(key)}


def _baseline(
    settings: EvaluateSettings,
    where: Mapping[str, Any],
    model: PolicyModel,
    shared: Mapping[str, Any],
    preset: Mapping[str, Any],
) -> PolicyModel:
    """Open the baseline with the plugin that its own files choose.

    It takes those of the policy's options, `shared`, that this plugin has too.
    """
    own = {"plugin": settings.baseline_model, **where, **(settings.baseline_options or {})}
    with about_the_baseline(where["checkpoint"], "cannot be opened"):
        with recording(quiet=True):  # It is not yet known which of the options apply to it.
            family = registry.find("model", resolve_model({**shared, **own})["plugin"])
        is_same_family = isinstance(model, family) or issubclass(family, type(model))
        known = family.options_class().model_fields if is_same_family else {}
        config = {key: value for key, value in shared.items() if key in known} | own
        if own["plugin"] != "auto" and issubclass(family, PolicyModel):
            checkpoint = _checkpoint(config)
            implied = {} if checkpoint.compact else family.defaults_for(checkpoint, config)
            config = implied | config
        return _open(config, preset)


@contextmanager
def about_the_baseline(location: str, fault: str = "does not fit") -> Iterator[None]:
    """A refusal may advise a `model.` key, which is the policy's, so this adds the baseline's."""
    try:
        yield
    except CalibError as error:
        raise CalibError(
            f"baseline={location} {fault}. {error}\nThe baseline's own keys are "
            "baseline_model=PLUGIN and 'baseline_options={KEY:VALUE}'."
        ) from error
