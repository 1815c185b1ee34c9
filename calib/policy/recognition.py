"""Tells the model from a checkpoint's files, and describes the checkpoint."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from calib.base import registry
from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.base.paths import user_path
from calib.contracts.model import PolicyOptions
from calib.contracts.tensor_index import PARTS
from calib.files import openpi
from calib.files.checkpoint import Checkpoint
from calib.files.compact import MANIFEST, Manifest, read_manifest
from calib.files.model_folders import usual_folder
from calib.files.weight_files import require_float
from calib.policy.model import PolicyModel

_LEFT_OPEN = (None, "auto")
_FREE_TO_CHANGE = ("plugin", "absent_cameras", "num_steps")
_WITHOUT_LANGUAGE_MODEL = {
    "act": "ACT",
    "diffusion": "Diffusion Policy",
    "gaussian_actor": "The Gaussian actor",
    "sac": "SAC",
    "tdmpc": "TD-MPC",
    "vqbet": "VQ-BeT",
}
_SHOWN = ("answer", "cameras", "state_width", "action_width", "chunk", "statistics")
_KEYS = ("checkpoint", "family", "variant", *_SHOWN, "robots", "bytes_by_part")


class NotACheckpointError(CalibError):
    """Nothing at a location describes a model."""


class UnknownModelError(CalibError):
    """A checkpoint is of a kind that no model reads."""


def open_model(config: Mapping[str, Any]) -> PolicyModel:
    """The policy that the `model` group describes, with no weights loaded."""
    model = _build(resolve_model(config))
    compact, is_on_hub = model.checkpoint.compact, model.checkpoint.source.commit is not None
    if compact and is_on_hub and config["plugin"] != "auto":  # Its manifest was not seen until now.
        return _build(_as_made(config, compact))
    return model


def resolve_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """The `model` group, with `plugin: auto` replaced by the family and what its files imply."""
    if config["plugin"] != "auto":
        manifest = user_path(usual_folder(str(config.get("checkpoint")))) / MANIFEST
        return _as_made(config, read_manifest(manifest)) if manifest.is_file() else dict(config)
    given = {key: value for key, value in config.items() if value is not None and key != "plugin"}
    if "checkpoint" not in given:
        raise CalibError("model=auto needs a checkpoint. Add model.checkpoint=FOLDER.")
    # An adapter may have no config.json but its base's, which only these keys can find.
    keys = {key: given[key] for key in given.keys() & PolicyOptions.model_fields.keys()}
    checkpoint = PolicyOptions.parse(keys, "model").open_checkpoint(str(given["checkpoint"]))
    if checkpoint.compact:
        return _as_made({"plugin": "auto", **given}, checkpoint.compact)
    name, family = _recognise(checkpoint, given)
    return {"plugin": name, **family.defaults_for(checkpoint, given), **given}


def _build(config: Mapping[str, Any]) -> PolicyModel:
    model_class, options = registry.parse("model", config)
    if not issubclass(model_class, PolicyModel):
        raise CalibError(
            f"model={config['plugin']} makes sets, and is not a policy that can be run. "
            "Give a policy's checkpoint, with model=auto."
        )
    model: PolicyModel = model_class(options)
    return model


def _as_made(config: Mapping[str, Any], manifest: Manifest) -> dict[str, Any]:
    """Completes the options with those that a compact policy was made with.

    Under `model=auto` every value is the user's own, so one that differs is meant. A named model
    brings defaults too, which must not change the policy unasked.
    """
    made, is_auto = manifest.model, config["plugin"] == "auto"
    name = made["plugin"] if is_auto else config["plugin"]
    if name != made["plugin"] and not _extends(name, made["plugin"]):
        return dict(config)
    chosen = {**config, "plugin": name}
    for key, value in made.items():
        given = chosen.get(key)
        if given in _LEFT_OPEN:
            chosen[key] = value
        elif isinstance(given, Mapping) and isinstance(value, Mapping):
            chosen[key] = {**value, **given}
        if key in _FREE_TO_CHANGE or value in _LEFT_OPEN or chosen[key] == value:
            continue
        difference = f"The compact policy was made with model.{key}={value}, and now gets {given}"
        if not is_auto:
            raise CalibError(
                f"{difference}. Use model=auto, which runs it as it was made and also lets you "
                f"change model.{key} on purpose."
            )
        warn(f"{difference}. It was neither calibrated nor measured that way.")
    return chosen


def _extends(name: str, other: str) -> bool:
    """Whether one model plugin is a subclass of another, which may no longer be installed."""
    is_installed = other in registry.names("model")
    return is_installed and issubclass(registry.find("model", name), registry.find("model", other))


def _recognise(checkpoint: Checkpoint, given: Mapping[str, Any]) -> tuple[str, type[PolicyModel]]:
    kind = checkpoint.type
    if openpi.is_pytorch(checkpoint):
        kind = openpi.family(checkpoint, given.get("openpi_config"))
    classes = {name: registry.find("model", name) for name in registry.names("model")}
    families = {name: found for name, found in classes.items() if issubclass(found, PolicyModel)}
    fitting = {name: family for name, family in families.items() if kind in family.types}
    # A plugin that extends a family inherits its types, and is used only when it is named.
    names = [
        name for name, one in fitting.items() if not set(one.__mro__[1:]) & {*fitting.values()}
    ]
    if len(names) > 1:
        raise CalibError(
            f"Several models read {checkpoint.label}: {', '.join(names)}. "
            f"Choose one, as in model={names[0]}."
        )
    if not (names or checkpoint.has("config.json") or openpi.is_jax(checkpoint)):
        raise NotACheckpointError(
            f"{checkpoint.label} has no config.json, so it is not a checkpoint. "
            "Point model.checkpoint at the folder that has one."
        )
    if not names:
        raise UnknownModelError(f"{checkpoint.label} {_why_unread(checkpoint, list(families))}")
    return names[0], families[names[0]]


def _why_unread(checkpoint: Checkpoint, families: Sequence[str]) -> str:
    kind = checkpoint.type
    if kind is None and openpi.is_jax(checkpoint):
        return (
            "is a JAX checkpoint, which is not supported. If it is openpi's pi0 or pi0.5, convert "
            "it with openpi's examples/convert_jax_model_to_pytorch.py (docs/checkpoints.md)."
        )
    if kind is None:
        return (
            "has a config.json with no type or model_type, so its model is unknown. "
            "Use the config.json that was saved with these weights."
        )
    if kind in _WITHOUT_LANGUAGE_MODEL:
        return (
            f"is a LeRobot '{kind}' checkpoint, which no model reads. "
            f"{_WITHOUT_LANGUAGE_MODEL[kind]} is not supported: calib works only on policies "
            "that are built on a language model."
        )
    return (
        f"is a '{kind}' checkpoint, which no model reads. That family is not supported; calib has "
        f"{', '.join(families)}. A plugin can add another (docs/plugins.md)."
    )


def describe_checkpoint(location: str, **options: Any) -> dict[str, Any]:
    """What `calib inspect` shows. Of several `robots`, the first is described. `problems` lists
    what would stop `load_policy`."""
    model = open_model({"plugin": "auto", "checkpoint": location, **options})
    about: dict[str, Any] = {"checkpoint": model.checkpoint.label, "family": model.family}
    about["variant"] = model.variant
    problems: list[str] = []
    with _noting(problems):
        processor = model.processor(next(iter(model.robots), None))
        about |= {key: getattr(processor, key) for key in _SHOWN} | {"robots": list(model.robots)}
    with _noting(problems):
        model.processor().require_complete()
    with _noting(problems):
        about["bytes_by_part"] = _sizes(model)
    return dict.fromkeys(_KEYS) | about | {"problems": list(dict.fromkeys(problems))}


@contextmanager
def _noting(problems: list[str]) -> Iterator[None]:
    try:
        yield
    except CalibError as error:
        problems.append(str(error))


def _sizes(model: PolicyModel) -> dict[str, int] | None:
    """The bytes of each part, or None if they are in ONNX graphs or finding them would take a
    download. What acting never reads is counted as `unread`."""
    checkpoint = model.checkpoint
    if checkpoint.is_onnx or not checkpoint.has_weights_on_disk():
        return None
    tensors, sizes = model.tensors, Counter[str]()
    tensors.stored(tensors.table)  # That refuses a checkpoint which is quantized already.

    def part(name: str) -> str:
        return "unread" if tensors.is_unread(name) else tensors.part(name)

    for name in checkpoint.weight_map:
        sizes[part(name)] += (stored := checkpoint.tensor(name)).nbytes
        if tensors.unread is not None and name.endswith(".weight") and part(name) != "unread":
            require_float(checkpoint.label, name, stored)
    for module, file in checkpoint.attached.items():
        if checkpoint.has(file):
            sizes[part(f"{module}.")] += checkpoint.source.path(file).stat().st_size
    return {name: sizes[name] for name in (*PARTS, "table", "unread")}
