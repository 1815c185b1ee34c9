"""The executor contract."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Self

from calib.base.options import Plugin
from calib.base.runtime import DType, Runtime, resolve_runtime
from calib.job.production import Piece, Producer


class Executor(Plugin, ABC):
    """A context manager, so that it can release what it started."""

    def runtime(
        self, device: str, dtype: DType | Literal["auto"], batch_size: int | Literal["auto"]
    ) -> Runtime:
        """Resolve each `auto` for the machines that will do the work."""
        return resolve_runtime(device, dtype, batch_size)

    @abstractmethod
    def run(
        self, producer: Producer, spans: Sequence[range], advance: Callable[[int], object]
    ) -> Iterator[Piece]:
        """The finished slices in order, with only a few in memory at a time."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        return
