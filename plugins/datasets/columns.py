"""Finds and orders stored keys, and joins the arrays that make up a state or an action."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from calib.base.errors import CalibError, DamagedDataError, suggest
from calib.contracts.checks import parsing
from calib.files.arrays import Array


def first_present(candidates: Iterable[Sequence[str]], known: Collection[str]) -> list[str]:
    """The first group of keys that a dataset has in full."""
    return next((list(keys) for keys in candidates if all(key in known for key in keys)), [])


def require_keys(
    keys: Iterable[str], known: Collection[str], option: str, prefixes: Sequence[str] = ()
) -> list[str]:
    """The stored names of the keys that the user gave, who may have left out a prefix."""
    found = []
    for key in keys:
        stored = first_present(([prefix + key] for prefix in ("", *prefixes)), known)
        found += stored
        if not stored:
            raise CalibError(
                f"The dataset has no key '{key}'; correct dataset.{option}. {suggest(key, known)}"
            )
    return found


def in_number_order(names: Iterable[str]) -> list[str]:
    """Sort names so that `demo_2` comes before `demo_10`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(20), name))


def joined(parts: Sequence[Array]) -> Array | None:
    """The parts side by side as [steps, n]. Floats keep their type, and the rest become float64."""
    if not parts:
        return None
    if len(lengths := {len(part) if part.ndim else 0 for part in parts}) > 1:
        raise DamagedDataError(f"the parts of a signal differ in length: {sorted(lengths)}.")
    with parsing("a signal"):
        flat = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
        values = np.concatenate(flat, axis=1)
        return values if values.dtype.kind == "f" else values.astype(np.float64)


def part_names(
    widths: Mapping[str, int], own: Mapping[str, Sequence[str]] | None = None
) -> list[str]:
    """Names for the columns of joined keys. They are made from the keys unless `own` has them
    all."""
    stated = {key: (own or {}).get(key, ()) for key in widths}
    names = [name for key in widths for name in stated[key]]
    if len(set(names)) == sum(widths.values()):
        return names
    if len(widths) == 1:
        return []
    leaves = [re.split(r"[./]", key)[-1] for key in widths]
    labels = leaves if len(set(leaves)) == len(leaves) else list(widths)
    return [
        label if width == 1 else f"{label} {column}"
        for label, (key, width) in zip(labels, widths.items(), strict=True)
        for column in stated[key] or range(width)
    ]
