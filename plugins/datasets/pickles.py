"""Reads pickles as data. No class or function that a pickle names is ever imported or called.

NumPy's names get stand-ins too, because its own unpickling trusts the sizes and flags it is given.
"""

import io
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from calib.base import limits
from calib.base.errors import DamagedDataError
from calib.files.arrays import Array

_TUPLE_ITEMS = 10_000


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
    """Plain values, `Record`s, and arrays that `numbers` opens."""
    limits.require_within(path.stat().st_size, limits.DOCUMENT_BYTES, f"The size of {path}")
    try:
        return _Unpickler(io.BytesIO(path.read_bytes())).load()
    except DamagedDataError as error:
        raise DamagedDataError(f"{path} is refused: {error}") from None
    except Exception as error:  # Bad opcodes raise nearly anything.
        raise DamagedDataError(f"{path} is not a readable pickle ({error!r}).") from None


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


def _bounded(load: Callable[[Any], None]) -> Callable[[Any], None]:
    """Hashing a tuple follows all of it, so a deep or self-multiplying one could crash or hang."""

    def load_tuple(unpickler: Any) -> None:
        load(unpickler)
        level, items = [unpickler.stack[-1]], 0
        for _ in range(limits.NESTING):
            level = [item for parent in level for item in parent if isinstance(item, tuple)]
            if (items := items + sum(map(len, level))) > _TUPLE_ITEMS:
                break
            if not level:
                return
        raise DamagedDataError("it nests tuples too deeply.")

    return load_tuple


def _load_bytearray(unpickler: Any) -> None:
    """The stock reader allocates the claimed length before it reads."""
    unpickler.append(unpickler.read(int.from_bytes(unpickler.read(8), "little")))


class _Unpickler(pickle._Unpickler):
    """The Python implementation, since the C one sizes its tables by numbers in the file."""

    dispatch: ClassVar[dict[int, Any]] = {
        **pickle._Unpickler.dispatch,
        **{
            code: _bounded(pickle._Unpickler.dispatch[code])
            for code in pickle.TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3
        },
        pickle.BYTEARRAY8[0]: _load_bytearray,
    }

    def find_class(self, module: str, name: str) -> Any:
        found = _STAND_INS.get(f"{module.replace('numpy._core', 'numpy.core')}.{name}")
        if found is None:
            raise DamagedDataError(f"it names {module}.{name}, which is not plain data.")
        return found
