"""Results that are costly to compute, kept in the user's cache folder or in memory."""

import os
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Generic, TypeVar, cast

import platformdirs
from pydantic import TypeAdapter
from pydantic_core import to_json

from calib.base.paths import user_path
from calib.base.version import __version__
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole

T = TypeVar("T")
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def cache_folder() -> Path:
    chosen = os.environ.get("CALIB_CACHE")
    return user_path(chosen) if chosen else platformdirs.user_cache_path("calib")


def file_stamp(paths: Iterable[Path]) -> str:
    """A hash of the files' sizes and times. Unlike a fingerprint, it holds on this machine only."""
    return Watch().add(paths)


class Watch:
    """Notices that files were written, by their ctime, and so even if they were then restored."""

    def __init__(self) -> None:
        self._seen: dict[str, tuple[int, ...]] = {}

    def add(self, paths: Iterable[Path]) -> str:
        """Watch files, and return a hash of their sizes and times when they were first added."""
        names = [str(path) for path in paths]
        return fingerprint([(name, *self._seen.setdefault(name, _state(name))) for name in names])

    def changed(self, paths: Iterable[Path]) -> list[str]:
        states = {name: _state(name) for name in sorted(map(str, paths))}
        return [name for name, state in states.items() if self._seen.get(name, state) != state]


def _state(name: str) -> tuple[int, ...]:
    try:
        status = Path(name).stat()
    except FileNotFoundError:
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def cached(kind: str, key: Any, shape: type[T], build: Callable[[], T], stamp: str = "") -> T:
    """What `build` returned for `key`, unless `stamp` has changed since."""
    value = recall(kind, key, shape, stamp)
    if value is None:
        value = build()
        remember(kind, key, value, stamp)
    return value


def recall(kind: str, key: Any, shape: type[T], stamp: str = "") -> T | None:
    with suppress(OSError, ValueError):  # A damaged entry counts as a missing one.
        seal, body = _entry(kind, key).read_bytes().split(b"\n", 1)
        if seal.decode() == fingerprint(__version__, stamp, body):
            return cast(T, _adapter(shape).validate_json(body))
    return None


def remember(kind: str, key: Any, value: Any, stamp: str = "") -> None:
    """Store a value if that is possible. A cache that cannot be written only costs time."""
    with suppress(OSError, ValueError):
        store(kind, key, value, stamp)


def store(kind: str, key: Any, value: Any, stamp: str = "") -> None:
    """Like `remember`, for a caller that must know if the entry could not be written."""
    with written_whole(_entry(kind, key)) as draft:
        body = to_json(value)
        draft.write_bytes(fingerprint(__version__, stamp, body).encode() + b"\n" + body)


def _entry(kind: str, key: Any) -> Path:
    return cache_folder() / kind / fingerprint(key)


class Recent(Generic[T]):
    """The last few values used, such as open files. A pickled copy starts empty.

    With `weigh`, `size` bounds their total weight, and the very last is kept whatever it weighs.
    """

    def __init__(self, size: int, weigh: Callable[[T], int] | None = None) -> None:
        from cachetools import LRUCache  # Another quantizer's environment reads sets without it.

        self._size, self._weigh = size, weigh
        self._values = LRUCache[Hashable, T](size, weigh and (lambda v: min(weigh(v), size)))

    def get(self, key: Hashable, build: Callable[[], T]) -> T:
        if key not in self._values:
            self._values[key] = build()
        return self._values[key]

    def __reduce__(self) -> tuple[Any, ...]:
        return Recent, (self._size, self._weigh)
