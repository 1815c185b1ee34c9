"""What the dimensions of an action are called, and which of them are grippers."""

from collections.abc import Sequence


def dimension_names(recorded: Sequence[str], width: int) -> list[str]:
    """The dataset's names, unless the policy's actions have another width than the dataset's."""
    return list(recorded) if len(recorded) == width else [f"action {n}" for n in range(width)]


def gripper_columns(names: Sequence[str], known: Sequence[int] = ()) -> list[int]:
    """Those that a convention makes `known`, or else those whose names say so."""
    return sorted(known) or [n for n, name in enumerate(names) if "gripper" in name.lower()]
