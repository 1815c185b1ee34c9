"""The default name of an evaluation."""

import re
from pathlib import PurePath

from calib.evaluate.origins import provenance_of
from calib.files.checkpoint import Checkpoint

_COMMON_FOLDERS = {"policy", "checkpoint", "checkpoints", "pretrained_model"}
_STEP = re.compile(r"last|(checkpoint-)?\d+")
_LONGEST = 48


def default_name(checkpoint: Checkpoint, place: str) -> str:
    """Quantizers and trainers give every result the same folder name, so the run's name is used."""
    words: list[str] = []
    for folder in reversed(PurePath(checkpoint.label).parts):
        if folder not in _COMMON_FOLDERS:
            words.insert(0, folder)
            if not _STEP.fullmatch(folder):
                break
    run, made = "_".join(words), provenance_of(checkpoint).get("name", "")
    texts = (run, "" if made in run else made, PurePath(place).name)
    safe = (re.sub(r"[^\w.-]+", "_", text).strip("._") for text in texts)
    return "_".join(text.encode()[:_LONGEST].decode(errors="ignore") for text in safe if text)
