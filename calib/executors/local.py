"""Computes in this process, while a thread decodes the next slice."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from calib.executors.executor import Executor
from calib.job.production import Piece, Producer


class Local(Executor):
    def run(
        self, producer: Producer, spans: Sequence[range], advance: Callable[[int], object]
    ) -> Iterator[Piece]:
        with ThreadPoolExecutor(1, "calib-decode") as thread:
            preparing = thread.submit(producer.prepare, spans[0])
            if producer.needs_embedder:
                _ = producer.embedder  # The weights load while the first slice is decoded.
            for following in (*spans[1:], None):
                prepared = [preparing.result()]
                if following is not None:
                    preparing = thread.submit(producer.prepare, following)
                yield producer.embed(prepared.pop(), advance)
