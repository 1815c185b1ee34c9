"""Puts the columns of a dataset's state and action into a policy's order, by their names."""

from collections.abc import Mapping, Sequence
from itertools import combinations

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.contracts.column_names import misplaced, places_in
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal

Names = Mapping[Signal, Sequence[str]]
_AS_STORED = "If the policy takes them as they are stored, add dataset.column_order=stored."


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
