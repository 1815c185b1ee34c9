"""What both routes know of a holdout: which of its frames are new, and what its columns are."""

from collections.abc import Sequence

from calib.base.errors import CalibError
from calib.base.notices import log
from calib.contracts.conventions import CONVENTIONS
from calib.evaluate.dimensions import dimension_names, gripper_columns
from calib.sets.calibration_set import CalibrationSet
from calib.sets.compare import shared_episodes


def unseen_frames(calibration: CalibrationSet, holdout: CalibrationSet) -> Sequence[int]:
    """Errors on an episode that was calibrated on look too small, so its frames are left out.

    Episodes are told by their content, so a copy in another dataset counts too.
    """
    shared = shared_episodes(calibration, holdout)
    rows = enumerate(holdout.frames.to_pylist())
    unseen = [index for index, row in rows if (row["dataset"], row["episode"]) not in shared]
    if not unseen:
        raise CalibError(
            "The holdout shares all its episodes with the set, judged by their content, so its "
            "errors would look smaller than they are. Make the two sets with "
            "sampler.part=calibration and sampler.part=holdout."
        )
    if shared:
        log.info("The holdout shares %d episodes with the set. They are left out.", len(shared))
    return unseen


def action_columns(holdout: CalibrationSet, width: int) -> tuple[list[str], list[int]]:
    """Their names, and which are grippers, as `calib evaluate` has them.

    Where the datasets of a mixture disagree, the columns are only numbered.
    """
    found = []
    for dataset in holdout.record.provenance.datasets:
        names = dimension_names(dataset.fed_names("action"), width)
        convention = CONVENTIONS.get(dataset.convention or "")
        gripper = convention.gripper if convention and convention.action_width == width else None
        last = [width - 1] if gripper and gripper.signal == "state" else []
        found.append((names, gripper_columns(names, last)))
    names = found[0][0] if len({tuple(names) for names, _ in found}) == 1 else []
    grippers = found[0][1] if len({tuple(columns) for _, columns in found}) == 1 else []
    return dimension_names(names, width), grippers
