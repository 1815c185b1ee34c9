"""Finds the model at a location, which may be a training run or a repository of several models."""

import posixpath
import re

from calib.base.errors import CalibError, shortlist
from calib.base.notices import log
from calib.base.paths import user_path
from calib.files.source import Source, Subfolder, open_source

WEIGHTS, INDEX, _CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
_USUAL = (
    "",
    "policy",
    "pretrained_model",
    "last/pretrained_model",
    "checkpoints/last/pretrained_model",
)
_IN_REPOSITORY = re.compile(r"(([A-Za-z0-9][\w.-]*)/[\w.-]+)/(\w[\w.-]*)/?(@\S+)?", re.ASCII)


def usual_folder(location: str) -> str:
    """A training run, one of its steps, or a result of quantizing stands for the model in it."""
    folders = (user_path(location) / below for below in _USUAL if location)
    return next((str(folder) for folder in folders if (folder / _CONFIG).is_file()), location)


def open_model_folder(location: str, revision: str | None, key: str) -> Source:
    """`owner/name/folder` is a folder of a repository on the hub."""
    if (inside := _IN_REPOSITORY.fullmatch(location)) and not user_path(inside[2]).exists():
        return Subfolder(
            open_source(inside[1] + (inside[4] or ""), revision, "model", key), inside[3]
        )
    source = open_source(usual_folder(location), revision, "model", key)
    if key != "model.checkpoint" or source.has(_CONFIG):
        return source
    files = map(posixpath.split, source.walk(depth=2))
    with_weights = sorted({folder for folder, name in files if folder and name in (WEIGHTS, INDEX)})
    models = [folder for folder in with_weights if source.has(f"{folder}/{_CONFIG}")]
    if len(models) > 1:
        raise CalibError(
            f"{source.label} has no {_CONFIG}, but holds several models: {shortlist(models, 30)}. "
            f"Choose one, as in {key}={source.label}/{models[0]}"
        )
    if models:
        source = Subfolder(source, models[0])
        log.info("Using the checkpoint %s.", source.label)
    return source
