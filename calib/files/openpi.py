"""The folders that openpi's conversion script and its PyTorch trainer leave, and what they record.

Neither names its model. The script writes a `config.json` with a few sizes, and the trainer pickles
its whole training config into `metadata.pt`.
"""

import posixpath
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.files.checkpoint import Checkpoint
from calib.files.model_folders import OPENPI_METADATA, WEIGHTS
from calib.files.pickles import unpickle

_CONVERTED_KEYS = {"action_horizon", "paligemma_variant"}
_ORBAX_FILES = ("_CHECKPOINT_METADATA", "_METADATA", "manifest.ocdbt")


def is_pytorch(checkpoint: Checkpoint) -> bool:
    if checkpoint.has("config.json"):  # A `type` that was added by hand does not make it LeRobot's.
        return checkpoint.json("config.json").keys() >= _CONVERTED_KEYS
    has_weights = checkpoint.compact is not None or checkpoint.has(WEIGHTS)
    return has_weights and (checkpoint.has(OPENPI_METADATA) or bool(statistics_files(checkpoint)))


def is_jax(checkpoint: Checkpoint) -> bool:
    """Whether it holds Orbax's files, as a step of openpi's JAX trainer and its `params` do."""
    return any(posixpath.basename(n) in _ORBAX_FILES for n in checkpoint.source.walk(depth=2))


def statistics_files(checkpoint: Checkpoint) -> dict[str, str]:
    """Each `norm_stats.json` by its asset id, which is often a dataset's `owner/name`."""
    names = checkpoint.compact.files if checkpoint.compact else checkpoint.source.walk("assets")
    return {
        posixpath.dirname(name).removeprefix("assets/"): name
        for name in names
        if name.startswith("assets/") and name.endswith("/norm_stats.json")
    }


def recorded(checkpoint: Checkpoint) -> dict[str, Any]:
    """What the files keep of the training config: its `name`, and its model's and data's fields.

    The trainer's file is not counted among those in use: the options take over what it says, so a
    compact policy need not carry a pickle.
    """
    if checkpoint.has("config.json"):
        return checkpoint.json("config.json")
    if not checkpoint.has(OPENPI_METADATA):
        return {}
    config = _part(_unpickled_metadata(checkpoint), "config")
    fields = {**_part(config, "data"), **_part(config, "model"), "name": config.get("name")}
    return {key: value for key, value in fields.items() if isinstance(value, int | str)}


def has_weights_at_hand(checkpoint: Checkpoint) -> bool:
    """Whether the tensors may be asked for sizes, which otherwise would take a large download."""
    return checkpoint.compact is not None or (
        checkpoint.has_weights and checkpoint.has_weights_on_disk()
    )


def family(checkpoint: Checkpoint, config_name: object) -> str:
    """Whether the checkpoint is a `pi0` or a `pi05`."""
    if has_weights_at_hand(checkpoint):
        has_state_token = any(name.endswith("state_proj.weight") for name in checkpoint.weight_map)
        return "pi0" if has_state_token else "pi05"
    if (is_pi05 := recorded(checkpoint).get("pi05")) is not None:
        return "pi05" if is_pi05 else "pi0"
    if config_name:
        return "pi05" if str(config_name).startswith("pi05") else "pi0"
    raise CalibError(
        f"{checkpoint.label} is in openpi's layout, and only its weights tell pi0 from pi0.5. Name "
        "its training config, as in model.openpi_config=pi05_libero, or give model=pi0 or "
        "model=pi05."
    )


class _Opaque:
    """Stands in for every class and function that the trainer's pickle names."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def _unpickled_metadata(checkpoint: Checkpoint) -> object:
    """None if the file is unreadable. That is no error, since `model.` keys can replace it."""
    path = checkpoint.source.path(OPENPI_METADATA)
    try:
        with zipfile.ZipFile(path) as archive:
            (entry,) = (e for e in archive.infolist() if e.filename.endswith("/data.pkl"))
            limits.require_within(entry.file_size, limits.DOCUMENT_BYTES, f"The size of {path}")
            return unpickle(archive.read(entry), lambda name: _Opaque, str(path))
    except (DamagedDataError, zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError):
        return None


def _part(whole: object, key: str) -> Mapping[str, Any]:
    part = whole.get(key) if isinstance(whole, dict) else None
    return part if isinstance(part, dict) else {}
