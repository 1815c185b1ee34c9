"""Spreads the slices over Ray actors, each with its own copy of the model."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from pydantic import PositiveInt

from calib.base.errors import CalibError, import_extra
from calib.base.options import Options
from calib.base.runtime import Runtime, resolve_runtime
from calib.job.executor import Executor
from calib.job.producer import Producer, Slice
from calib.job.settings import Settings

_RETRIES = 3
_SLICES_PER_WORKER = 2  # One is decoded while the other is computed.


class RayOptions(Options):
    workers: PositiveInt | None = None
    address: str | None = None


class Ray(Executor):
    options: RayOptions

    def __init__(self, options: RayOptions) -> None:
        super().__init__(options)
        self._ray: Any = import_extra("ray", "ray", "executor=ray")
        self._connected_here = False

    def runtime(self, settings: Settings) -> Runtime:
        device, has_gpus = settings.device, self._resources().get("GPU", 0) >= 1
        if device.startswith("cuda") and (device != "cuda" or not has_gpus):
            raise CalibError(
                f"device={device} cannot be used: Ray gives each worker one of its GPUs, and it "
                f"has {'some' if has_gpus else 'none'}. Use device=auto."
            )
        gpus = int(has_gpus and device in ("auto", "cuda"))
        ask = self._ray.remote(num_gpus=gpus, num_cpus=0, max_calls=1)(resolve_runtime)
        asked = (device, settings.dtype, settings.batch_size, settings.threads)
        runtime: Runtime = self._result(lambda: self._ray.get(ask.remote(*asked)))
        return runtime

    def run(
        self, producer: Producer, spans: Sequence[range], advance: Callable[[int], object]
    ) -> Iterator[Slice]:
        from ray.util import ActorPool

        workers = self._start_workers(producer, len(spans))
        # The pool reuses a worker only after its result was taken, which bounds the memory in use.
        pool = ActorPool(workers * _SLICES_PER_WORKER)
        try:
            for span in spans:
                pool.submit(lambda worker, span: worker.produce.remote(span), span)
            for span in spans:
                yield self._result(pool.get_next)
                advance(len(span))
        finally:
            for worker in workers:
                self._ray.kill(worker)

    def _start_workers(self, producer: Producer, slices: int) -> list[Any]:
        resources = self._resources()
        cpus, on_gpu = int(resources.get("CPU", 1)), producer.runtime.device == "cuda"
        room = int(resources["GPU"]) if on_gpu else cpus
        nodes = sum(node["Alive"] and "CPU" in node["Resources"] for node in self._ray.nodes())
        count = self.options.workers or (room if on_gpu else nodes)
        if count > room:
            raise CalibError(
                f"executor.workers={count}, but Ray has {room} {'GPUs' if on_gpu else 'CPUs'}, "
                "and each worker needs one. Lower it."
            )
        smallest = min(n["Resources"]["CPU"] for n in self._ray.nodes() if "CPU" in n["Resources"])
        worker = self._ray.remote(
            num_gpus=int(on_gpu),
            num_cpus=1 if on_gpu else max(1, int(smallest) // -(-count // nodes)),
            max_concurrency=_SLICES_PER_WORKER,
            max_restarts=-1,
            max_task_retries=_RETRIES,
        )(Worker)
        self._shared = self._ray.put(producer)  # A restarted worker reads this again.
        return [worker.remote(self._shared) for _ in range(min(count, slices))]

    def _resources(self) -> dict[str, float]:
        if not self._ray.is_initialized():
            os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
            address = self.options.address
            local = {} if address else {"include_dashboard": False}
            try:
                self._ray.init(address or "local", logging_level="error", **local)
            except (ConnectionError, ValueError) as error:
                raise CalibError(
                    f"Ray did not start or connect: {error} Check executor.address."
                ) from None
            self._connected_here = True
        return dict(self._ray.cluster_resources())

    def _result(self, get: Callable[[], Any]) -> Any:
        try:
            return get()
        except self._ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except self._ray.exceptions.RayError as error:
            raise CalibError(
                f"Ray gave up on a piece of work: {str(error).splitlines()[0]} "
                "Check the workers' memory, then run the same command to continue."
            ) from error

    def __exit__(self, *error: object) -> None:
        if self._connected_here:
            self._ray.shutdown()


class Worker:
    def __init__(self, producer: Producer) -> None:
        self._producer = producer
        # Neither a dataset nor a model is thread-safe, so each gets a thread of its own.
        self._decoder, self._device = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def produce(self, span: range) -> Slice:
        prepared = self._decoder.submit(self._producer.prepare, span).result()
        return self._device.submit(self._producer.embed, prepared).result()
