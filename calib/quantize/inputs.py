"""What both routes need to know of their sets: the model that made them, and the holdout's use."""

from collections.abc import Sequence
from typing import Any

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.contracts.sample import Attention
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import shared_episodes
from calib.sets.metadata import ModelRecord
from calib.sets.verify import require_intact
from calib.tracking.artifacts import load_set


def open_intact(location: str, attention: Attention | None = None) -> CalibrationSet:
    samples = load_set(location, attention)
    require_intact(samples.metadata_path)
    return samples


def recorded_model(made: ModelRecord) -> dict[str, Any]:
    """The `model` group that a set was made with, with its checkpoint at the same commit."""
    config, checkpoint = {**made.options, "plugin": made.plugin}, made.checkpoint
    if checkpoint is None:
        return config
    return config | {"checkpoint": checkpoint.location, "revision": checkpoint.commit}


def unseen_frames(calibration: CalibrationSet, holdout: CalibrationSet) -> Sequence[int]:
    """The holdout's frames from episodes that were not calibrated on. Errors on the others would
    look too small. Episodes are told by their content, so a copy in another dataset counts too."""
    shared = shared_episodes(calibration, holdout)
    frames = enumerate(holdout.frames.to_pylist())
    unseen = [n for n, frame in frames if (frame["dataset"], frame["episode"]) not in shared]
    if not unseen:
        raise CalibError(
            "The holdout shares all its episodes with the set, judged by their content, so its "
            "errors would look smaller than they are. Make the two sets with "
            "sampler.part=calibration and sampler.part=holdout."
        )
    if shared:
        log.info("The holdout shares %d episodes with the set. They are left out.", len(shared))
    return unseen
