"""The names that datasets and checkpoints give to the columns of a state or an action."""

from collections.abc import Sequence


def flat_names(stated: object) -> list[str]:
    """The names as one list. LeRobot may store a list, nested lists, or a map to positions."""
    if isinstance(stated, dict):
        has_places = all(isinstance(place, int) for place in stated.values())
        stated = sorted(stated, key=stated.__getitem__) if has_places else list(stated.values())
    groups = stated if isinstance(stated, list) else []
    names = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    return names if all(isinstance(name, str) and name.isprintable() for name in names) else []


def places_in(stored: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """The stored column of each wanted name, or None where not exactly one column has it."""
    joints = [_joint(name) for name in stored]
    return [
        joints.index(joint) if joints.count(joint) == 1 else None for joint in map(_joint, wanted)
    ]


def misplaced(stored: Sequence[str], wanted: Sequence[str]) -> str | None:
    """The first name that two lists of equal length have in different places, if any."""
    places = enumerate(places_in(stored, wanted) if len(stored) == len(wanted) else ())
    return next((wanted[column] for column, place in places if place not in (None, column)), None)


def _joint(name: str) -> str:
    """Early releases of LeRobot wrote `main_gripper` where later ones write `gripper.pos`."""
    return name.casefold().removeprefix("main_").removesuffix(".pos")
