"""Reads a pickle as data. No class or function that it names is ever imported or called."""

import io
import pickle
from collections.abc import Callable
from typing import Any, ClassVar

from calib.base import limits
from calib.base.errors import DamagedDataError

_TUPLE_ITEMS = 10_000


def unpickle(data: bytes, stand_in: Callable[[str], Any], origin: str) -> Any:
    """`stand_in` gives what takes the place of a `module.name`, or None to refuse it."""
    try:
        return _Unpickler(data, stand_in).load()
    except DamagedDataError as error:
        raise DamagedDataError(f"{origin} is refused: {error}") from None
    except Exception as error:  # Bad opcodes raise nearly anything.
        raise DamagedDataError(f"{origin} is not a readable pickle ({error!r}).") from None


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

    def __init__(self, data: bytes, stand_in: Callable[[str], Any]) -> None:
        super().__init__(io.BytesIO(data))
        self._stand_in = stand_in

    def find_class(self, module: str, name: str) -> Any:
        found = self._stand_in(f"{module}.{name}")
        if found is None:
            raise DamagedDataError(f"it names {module}.{name}, which is not plain data.")
        return found
