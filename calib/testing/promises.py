"""What the checks share: finding the plugin, and naming the promise that it breaks."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from calib.base import registry
from calib.base.errors import first_line
from calib.files.arrays import Array


class ContractError(AssertionError):
    """A plugin broke a promise of its contract. Whatever it raised itself is the cause."""


class UnmetError(Exception):
    """Says how a promise was broken. `PluginUnderTest.promises` adds which promise it was."""


class PluginUnderTest:
    """A plugin under test, with its options."""

    def __init__(self, group: registry.Group, plugin: type | str, values: Mapping[str, Any]):
        self.plugin: Any = registry.find(group, plugin) if isinstance(plugin, str) else plugin
        self._group, self._values = group, values
        self.options()  # A wrong key is the caller's mistake, and no broken promise.

    def options(self, **changes: Any) -> Any:
        return self.plugin.options_class().parse({**self._values, **changes}, self._group)

    def build(self, **changes: Any) -> Any:
        return self.plugin(self.options(**changes))

    @contextmanager
    def promises(self, promise: str) -> Iterator[None]:
        broken = f"{self.plugin.__name__} breaks the promise that {promise}:"
        try:
            yield
        except UnmetError as error:
            raise ContractError(f"{broken} {error}.") from error.__cause__
        except Exception as error:
            raise ContractError(f"{broken} {type(error).__name__}: {first_line(error)}") from error


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise UnmetError(otherwise)


def require_same(
    found: Mapping[str, Array], expected: Mapping[str, Array], where: str, tolerance: float = 0
) -> None:
    """Require equal names, types, shapes and values. `tolerance` is a share of the largest
    value."""
    require(found.keys() == expected.keys(), f"{where} has {sorted(found)}, not {sorted(expected)}")
    for key, wanted in expected.items():
        got = found[key]
        require(isinstance(got, np.ndarray | np.generic), f"{key} of {where} is no NumPy array")
        kinds = [f"{array.dtype} {list(array.shape)}" for array in (got, wanted)]
        require(kinds[0] == kinds[1], f"{key} of {where} is {kinds[0]}, not {kinds[1]}")
        if tolerance and got.dtype.kind == "f":
            same = np.allclose(got, wanted, 0, tolerance * np.abs(wanted).max(initial=0))
        else:
            same = got.tobytes() == wanted.tobytes()
        require(same, f"{key} of {where} has other values")
