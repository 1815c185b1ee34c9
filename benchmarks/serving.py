"""What `calib serve` adds to a request, and its memory under load: python -m benchmarks.serving.

The server has a process of its own, on Linux, and a policy that answers at once. Time is the whole
round trip over loopback, from an encoded request with two 224 × 224 images to the reply's bytes.
"""

import multiprocessing
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
from websockets.sync.client import connect

from calib.base.terminal import print_table
from calib.contracts.processor import Processor
from calib.serve.listener import bound_socket, listening
from calib.serve.recorder import Recorder
from calib.serve.service import Service
from calib.serve.settings import ServeSettings
from calib.serve.wire import to_json, to_msgpack

CLIENTS, REQUESTS, TIMED = 8, 10_000, 300
_ROBOT_SECONDS = 0.05  # between the requests that are recorded


class _Processor(Processor):
    cameras = ("image", "wrist_image")
    state_width, action_width, chunk, noise_shape = 8, 7, 10, (10, 32)

    def rows(self, *_: Any) -> Any:
        return {}


def _run_server(protocol: str, record: str | None, parent: Connection) -> None:
    processor = _Processor()
    policy: Any = SimpleNamespace(processor=processor, act_on=lambda *_: [np.ones((10, 7), "f4")])
    settings = ServeSettings.parse({"protocol": protocol, "port": 0})
    recorder = Recorder(Path(record), 10, "none") if record else None
    service = Service(policy, settings, recorder)
    with bound_socket(settings, None) as bound, listening(service, bound, None):
        parent.send(bound.getsockname()[1])
        while parent.recv():
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            usage = {"mb": pages * resource.getpagesize() / 1e6, "seconds": time.process_time()}
            parent.send(usage | service.figures())
    if recorder:
        recorder.close()


@contextmanager
def _server(protocol: str, record: str | None) -> Iterator[tuple[int, Callable[[], Any]]]:
    """Its port, and a function that gives its figures."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_run_server, args=(protocol, record, theirs), daemon=True)
    process.start()

    def figures() -> Any:
        ours.send(True)
        return ours.recv()

    yield ours.recv(), figures
    ours.send(False)
    process.join()


def ask(protocol: str, port: int, count: int, pause: float = 0) -> list[float]:
    """Milliseconds of each request. As upstream's do, the HTTP client connects for each."""
    images = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3), np.uint8)
    values, times = (*images, np.zeros(8), "pick up the bowl"), []

    def timed(send: Callable[[], object]) -> None:
        for _ in range(count):
            start = time.perf_counter()
            send()
            times.append(1000 * (time.perf_counter() - start))
            time.sleep(pause)

    if protocol == "openpi":
        keys = ["observation/image", "observation/wrist_image", "observation/state", "prompt"]
        data = to_msgpack(dict(zip(keys, values, strict=True)))
        with connect(f"ws://127.0.0.1:{port}", compression=None, proxy=None) as link:
            link.recv()
            timed(lambda: (link.send(data), link.recv()))
        return times
    keys = ["full_image", "wrist_image", "state", "instruction"]
    data = to_json(dict(zip(keys, values, strict=True))).encode()

    def post() -> None:
        with closing(HTTPConnection("127.0.0.1", port)) as link:
            link.request("POST", "/act", data)
            link.getresponse().read()

    timed(post)
    return times


def added_time(protocol: str, record: str | None = None) -> list[str]:
    with _server(protocol, record) as (port, figures):
        ask(protocol, port, 10)
        before = figures()
        times = ask(protocol, port, TIMED, _ROBOT_SECONDS if record else 0)
        after = figures()
    assert after["requests"] == 10 + TIMED and not after.get("unrecorded")
    work = 1000 * (after["seconds"] - before["seconds"]) / TIMED
    name = protocol + (", recording" if record else "")
    return [name, *(f"{ms:.2f}" for ms in (*np.percentile(times, [50, 90]), work))]


def memory(protocol: str) -> list[str]:
    """After each fifth of the requests, for which the clients connect anew."""
    sizes, each = [], REQUESTS // CLIENTS // 5
    with _server(protocol, None) as (port, figures), ThreadPoolExecutor(CLIENTS) as pool:
        for _ in range(5):
            list(pool.map(lambda _: ask(protocol, port, each), range(CLIENTS)))
            sizes.append(f"{figures()['mb']:.1f}")
        assert figures()["requests"] == REQUESTS
    return [protocol, *sizes]


if __name__ == "__main__":
    with TemporaryDirectory() as folder:
        rows = [added_time("openpi"), added_time("openvla"), added_time("openpi", folder)]
    print_table(["Milliseconds", "median", "90%", "server's CPU"], rows)
    print()
    header = ["MB after", *(f"{REQUESTS * fifth // 5:,}" for fifth in range(1, 6))]
    print_table(header, [memory("openpi"), memory("openvla")])
