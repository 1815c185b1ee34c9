"""Checks that a dataset has the cameras, signals and column order that a model needs.

Each refusal names the key that mends it.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.contracts.cameras import is_wrist
from calib.contracts.column_names import misplaced, places_in
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal
from calib.files.arrays import Array

Names = Mapping[Signal, Sequence[str]]
_AS_STORED = "If the policy takes them as they are stored, add dataset.column_order=stored."


def any_cameras(dataset: Dataset, most: int | None = None) -> dict[str, str]:
    """The dataset's cameras, for a model that takes any number of them under any name."""
    cameras = dataset.rig.in_order()[:most]
    if not cameras:
        raise CalibError(f"{dataset.name} has no camera. Use a copy of it that has images.")
    return {camera: camera for camera in cameras}


def named_cameras(
    dataset: Dataset,
    keys: Sequence[str],
    renames: Mapping[str, str] | None = None,
    *,
    optional: bool = False,
    hint: str = "",
) -> dict[str, str]:
    """The dataset's camera for each of `keys`. Set `optional` if the model may lack some."""
    any_cameras(dataset)
    found = _assigned(dataset, keys, renames or {})
    absent = [key for key in keys if key not in found]
    if absent and not (optional and found):
        raise CalibError(
            f"The model needs the cameras {', '.join(keys)}, and {dataset.name} has none for "
            f"{absent[0]}. Choose among {shortlist(dataset.index.cameras, 10)} with "
            f"dataset.cameras=[FIRST,SECOND]{hint}."
        )
    if isinstance(dataset.options.cameras, list):
        surplus = dataset.rig.in_order()[len(keys) :]
        crossed = [key for key, camera in found.items() if is_wrist(key) and not is_wrist(camera)]
        if surplus or (crossed and any(map(is_wrist, found.values()))):
            pairs = ", ".join(f"{key} <- {camera}" for key, camera in found.items())
            warn(f"dataset.cameras is taken in the model's order, which gives only {pairs}.")
    return found


def _assigned(dataset: Dataset, keys: Sequence[str], renames: Mapping[str, str]) -> dict[str, str]:
    """Another copy of the training data may have only some of the names that are renamed. The
    rest are then found by their roles, and fill the slots that the checkpoint gave them."""
    found = dataset.rig.assign(keys, renames)
    if dataset.options.cameras is None and dataset.rig.is_renamed(keys, renames):
        trained_on = [old for old, key in renames.items() if key in keys]
        for old, camera in dataset.rig.assign(trained_on, {}).items():
            if camera not in found.values():
                found.setdefault(renames[old], camera)
    return {key: found[key] for key in keys if key in found}


def require_width(
    dataset: Dataset, signal: str, values: Array | None, width: int | None, hint: str = ""
) -> Array:
    """The values, provided that they exist and have the width, if one is given."""
    if values is None or width not in (None, values.shape[1]):
        has = f"no {signal}" if values is None else f"{values.shape[1]} {signal} values"
        raise CalibError(
            f"{dataset.name} has {has}, and the model needs {width or 'one'}. "
            f"Name the right keys with dataset.{signal}=[KEY,…]{hint}."
        )
    return values


def require_clock(dataset: Dataset, purpose: str) -> None:
    if dataset.example().time is None:
        is_libero = dataset.convention and "libero" in dataset.convention.name
        fix = "LIBERO runs at 20 Hz, so add dataset.fps=20" if is_libero else "Add dataset.fps=N"
        raise CalibError(f"{dataset.name} records no times, which {purpose}. {fix}")


def orders_by_name(dataset: Dataset, stored: Names, trained: Names) -> dict[Signal, list[int]]:
    """For each signal that must be reordered, the stored column of each of the policy's.

    `trained` has the checkpoint's names, which `dataset.column_order` outranks.
    """
    chosen = dataset.options.column_order
    if chosen == "stored":
        return {}
    wanted = {s: trained.get(s, ()) if chosen == "auto" else chosen for s in stored}
    matched = {s: order for s in stored if (order := _order(dataset, s, stored[s], wanted[s]))}
    if chosen != "auto" and not matched:
        raise CalibError(
            f"dataset.column_order must list every column of the state or the action of "
            f"{dataset.name} once: {shortlist(stored.get('action') or stored['state'], 30)}."
        )
    orders = {signal: order for signal, order in matched.items() if order != sorted(order)}
    if "action" in orders and "state" not in matched:
        warn(
            f"The actions of {dataset.name} are put into the policy's order by their names. Its "
            "state has other names, and stays in its stored order. Check that order."
        )
    elif "state" in orders and "action" in matched.keys() - orders.keys():
        warn(
            f"The state of {dataset.name} names its columns in another order than its actions, and "
            f"is put into the policy's order, as on LeRobot's robots. {_AS_STORED}"
        )
    return orders


def _order(
    dataset: Dataset, signal: Signal, stored: Sequence[str], wanted: Sequence[str]
) -> list[int]:
    """The stored column of each wanted one. It is empty if the names are of different columns."""
    places = [place for place in places_in(stored, wanted) if place is not None]
    if len(set(places)) == len(stored) == len(wanted):
        return places
    if name := misplaced(stored, wanted):
        raise CalibError(
            f"The {signal} of {dataset.name} has {name} in another column than the policy, and "
            f"their other names differ, so the order is unknown. The policy takes "
            f"{shortlist(wanted, 30)}. List the dataset's names in that order, as "
            f"'dataset.column_order=[NAME,…]'. {_AS_STORED}"
        )
    return []


def disagreement(signal: str, names: Sequence[tuple[str, Sequence[str]]]) -> str | None:
    """How two datasets, each given with its columns' names, differ in the order of a signal."""
    for (one, ours), (other, theirs) in combinations(names, 2):
        if name := misplaced(ours, theirs):
            return f"{one} and {other} have {name} in different columns of the {signal}"
    return None
