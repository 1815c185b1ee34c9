"""An executor decides where the slices of a plan are computed."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager

from calib.base.options import Plugin
from calib.base.runtime import Runtime, resolve_runtime
from calib.job.producer import Producer, Slice
from calib.job.settings import Settings


class Executor(Plugin, AbstractContextManager["Executor"]):
    """An executor is a context manager, so that it can stop the workers that it started."""

    def runtime(self, settings: Settings) -> Runtime:
        """Resolve each `auto` for the machines that will do the work."""
        return resolve_runtime(
            settings.device, settings.dtype, settings.batch_size, settings.threads
        )

    @abstractmethod
    def run(
        self, producer: Producer, spans: Sequence[range], advance: Callable[[int], object]
    ) -> Iterator[Slice]:
        """Yield the finished slices in order, and hold only a few in memory at a time."""

    def __exit__(self, *error: object) -> None:
        return


class Local(Executor):
    """Computes in this process, while a thread decodes the next slice."""

    def run(
        self, producer: Producer, spans: Sequence[range], advance: Callable[[int], object]
    ) -> Iterator[Slice]:
        with ThreadPoolExecutor(1, "calib-decode") as thread:
            preparing = thread.submit(producer.prepare, spans[0])
            if producer.needs_embedder:
                _ = producer.embedder  # The weights load while the first slice is decoded.
            for following in (*spans[1:], None):
                prepared = [preparing.result()]
                if following is not None:
                    preparing = thread.submit(producer.prepare, following)
                yield producer.embed(prepared.pop(), advance)
