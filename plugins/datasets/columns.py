"""Finds and orders stored keys, and joins the arrays that make up a state or an action."""

import re
from collections.abc import Collection, Iterable, Sequence

import numpy as np

from calib.base.errors import CalibError, suggest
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
    """`demo_2` before `demo_10`."""
    return sorted(names, key=lambda name: re.sub(r"\d+", lambda m: m[0].zfill(20), name))


def joined(parts: Sequence[Array]) -> Array | None:
    """[steps, n], in the stored type if that is a float."""
    if not parts:
        return None
    values = np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)
    return values if values.dtype.kind == "f" else values.astype(np.float64)
