"""Reads the pickles of RLBench and IRASim as data, with stand-ins for the classes that they name.

NumPy's names get stand-ins too, because its own unpickling trusts the sizes and flags it is given.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from calib.base import limits
from calib.base.errors import DamagedDataError
from calib.files.arrays import Array
from calib.files.pickles import unpickle


class Record:
    """Stands in for an RLBench object."""

    fields: dict[str, Any]

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fields = dict(state)


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.code, self.order = code, "="

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.order = state[1]


class _Array:
    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.shape, self.dtype, self.is_fortran, self.data = state[-4:]


def _array(*state: Any) -> _Array:
    array = _Array()
    array.__setstate__(state)
    return array


_STAND_INS: dict[str, Any] = {
    "rlbench.demo.Demo": Record,
    "rlbench.backend.observation.Observation": Record,
    "rlbench.backend.observation.UnimanualObservation": Record,
    "rlbench.backend.observation.UnimanualObservationData": Record,
    "rlbench.backend.observation.BimanualObservation": Record,
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(),
    "numpy.core.multiarray.scalar": lambda dtype, data: _array((), dtype, False, data),
    "numpy.core.numeric._frombuffer": lambda data, dtype, shape, order, *_: _array(
        shape, dtype, order == "F", data
    ),
}


def load_pickle(path: Path) -> Any:
    """Load a pickle as plain values, `Record`s, and stand-ins for arrays that `numbers` reads."""
    limits.require_within(path.stat().st_size, limits.DOCUMENT_BYTES, f"The size of {path}")
    return unpickle(path.read_bytes(), _stand_in, str(path))


def _stand_in(name: str) -> Any:
    return _STAND_INS.get(name.replace("numpy._core", "numpy.core"))


def numbers(value: Any) -> Array:
    """A pickled array, number or flat list of numbers as an array."""
    if isinstance(value, int | float):
        return np.asarray(value)
    if isinstance(value, list | tuple) and not any(isinstance(v, list | tuple) for v in value):
        return np.array([numbers(item) for item in value])
    try:
        code = value.dtype.order + value.dtype.code
        if re.fullmatch(r"[<>|=][biuf][1248]", code):
            order: Any = "F" if value.is_fortran else "C"
            return np.frombuffer(value.data, code).reshape(value.shape, order=order)
    except (AttributeError, TypeError, ValueError, OverflowError):
        pass
    raise DamagedDataError(f"the pickle has a {type(value).__name__} where numbers belong.")
