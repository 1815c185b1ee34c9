"""Finds the model at a location, which may be a training run or a repository of several models."""

import posixpath

from calib.base.errors import CalibError, shortlist
from calib.base.notices import log
from calib.base.paths import user_path
from calib.files.compact import MANIFEST
from calib.files.source import Source, Subfolder, open_source

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
OPENPI_METADATA = "metadata.pt"
_DESCRIPTIONS = ("config.json", MANIFEST, OPENPI_METADATA)
"""A model's folder has one of these files."""
_USUAL = (
    "",
    "pretrained_model",
    "last/pretrained_model",
    "checkpoints/last/pretrained_model",
    "policy",  # It is last, so that quantizing into a run's folder leaves the run its meaning.
)


def usual_folder(location: str) -> str:
    """A training run, one of its steps, or a result of quantizing stands for the model in it."""
    folders = (user_path(location) / below for below in _USUAL if location)
    described = (f for f in folders if any((f / name).is_file() for name in _DESCRIPTIONS))
    return str(next(described, location))


def open_model_folder(location: str, revision: str | None, key: str) -> Source:
    source = open_source(usual_folder(location), revision, "model", key)
    if key != "model.checkpoint" or _is_model(source, ""):
        return source
    models = [folder for folder in _USUAL if _is_model(source, folder)][:1] or _models_in(source)
    if len(models) > 1:
        raise CalibError(
            f"{source.label} has no config.json, but holds several models: "
            f"{shortlist(models, 30)}. Choose one, as in {key}={source.label}/{models[0]}"
        )
    if models:
        source = Subfolder(source, models[0])
        log.info("Using the checkpoint %s.", source.label)
    return source


def _is_model(source: Source, folder: str) -> bool:
    return any(source.has(posixpath.join(folder, name)) for name in _DESCRIPTIONS)


def _models_in(source: Source) -> list[str]:
    """The models one level down, and LeRobot's steps in checkpoints/N/pretrained_model."""
    files = map(posixpath.split, (*source.walk(depth=2), *source.walk("checkpoints", depth=3)))
    with_weights = {folder for folder, name in files if name in (WEIGHTS, INDEX, ADAPTER_WEIGHTS)}
    return sorted(folder for folder in with_weights if _is_model(source, folder))
