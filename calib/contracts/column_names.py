"""The names that datasets and checkpoints give to the columns of a state or an action."""

from collections.abc import Sequence


def flat_names(stated: object) -> list[str]:
    """LeRobot stores them as a list, as lists in a list or a dictionary, or with their places."""
    if isinstance(stated, dict):
        has_places = all(isinstance(place, int) for place in stated.values())
        stated = sorted(stated, key=stated.__getitem__) if has_places else list(stated.values())
    groups = stated if isinstance(stated, list) else []
    names = [name for group in groups for name in (group if isinstance(group, list) else [group])]
    return names if all(isinstance(name, str) and name.isprintable() for name in names) else []


def places_in(stored: Sequence[str], wanted: Sequence[str]) -> list[int | None]:
    """For each wanted name, the one stored column that has it."""
    joints = [_joint(name) for name in stored]
    return [
        joints.index(joint) if joints.count(joint) == 1 else None for joint in map(_joint, wanted)
    ]


def misplaced(stored: Sequence[str], wanted: Sequence[str]) -> str | None:
    """A name that two lists of one length have in different places, if there is one."""
    places = enumerate(places_in(stored, wanted) if len(stored) == len(wanted) else ())
    return next((wanted[column] for column, place in places if place not in (None, column)), None)


def _joint(name: str) -> str:
    """Early releases of LeRobot wrote `main_gripper` where later ones write `gripper.pos`."""
    return name.casefold().removeprefix("main_").removesuffix(".pos")
