"""A compact policy in W&B is taken wherever a checkpoint is."""

from calib.base.errors import CalibError
from calib.tracking.runs import WANDB_SCHEME


def local_checkpoint(location: str) -> str:
    """Download a `wandb://` location and give its folder. Any other location stays as it is."""
    if not location.startswith(WANDB_SCHEME):
        return location

    from calib.tracking.artifacts import is_policy, local_path

    if not is_policy(index := local_path(location)):
        raise CalibError(f"{location} is a set, not a compact policy. Give it as set=.")
    return str(index.parent)
