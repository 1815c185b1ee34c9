"""A peer in a process of its own. Its interpreter may have no calib, or another release of it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from tempfile import TemporaryFile
from typing import IO, Any

from numpy.typing import NDArray

from benchmarks.keeping import ROOT
from benchmarks.processes import resident_bytes

Act = Callable[..., NDArray[Any]]
"""It takes images, state, task and noise, as `Policy.act` does."""
Loaded = tuple[Act, str]
"""A peer, and the names and versions of what it runs in."""


class NotRunError(Exception):
    """A peer is not at hand, or has failed. The other rows go on without it."""


@dataclass(frozen=True)
class Call:
    """A function of `benchmarks.peers.runtimes`, as "module:name", and where it is to run."""

    function: str
    arguments: dict[str, Any]
    python: str = sys.executable

    def run(self, **further: Any) -> None:
        with _started(self, further, os.environ.copy()) as worker:
            worker.receive()

    @contextmanager
    def loaded(self, threads: int) -> Iterator["Worker"]:
        """For a function that also takes `threads`, and returns `Loaded`."""
        names = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
        environment = os.environ | dict.fromkeys(names, str(threads))
        with _started(self, {"threads": threads}, environment) as worker:
            worker.runtime = worker.receive()
            yield worker


@dataclass(frozen=True)
class Answer:
    actions: NDArray[Any]
    seconds: float
    peak_bytes: int


@dataclass
class Worker:
    process: subprocess.Popen[bytes]
    connection: Connection
    log: IO[str]
    runtime: str = ""

    def act(self, observation: Any, noise: NDArray[Any] | None) -> Answer:
        """Afterwards the process is paused, or its idle threads would spin in the next turn."""
        self.process.send_signal(signal.SIGCONT)
        self.connection.send((dict(observation.images), observation.state, observation.task, noise))
        answer = Answer(*self.receive())
        self.process.send_signal(signal.SIGSTOP)
        return answer

    def act_on(self, observations: list[Any], noises: list[Any]) -> list[NDArray[Any]]:
        """With this, a simulator can play a worker as it plays a `Policy`."""
        return [self.act(*pair).actions for pair in zip(observations, noises, strict=True)]

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, ConnectionError):
            code = self.process.wait()
            self.log.seek(0)
            print(output := self.log.read().strip(), file=sys.stderr)
            last_line = output.rpartition("\n")[2]
            raise NotRunError(f"Its process ended with status {code}: {last_line}") from None


@contextmanager
def _started(call: Call, further: dict[str, Any], environment: dict[str, str]) -> Iterator[Worker]:
    ours, theirs = Pipe()
    with ours, theirs, TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [call.python, "-m", __name__, str(theirs.fileno())],
            cwd=ROOT,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs.fileno()],
            process_group=0,  # The kernel then ends a paused worker whose parent was killed.
        )
        theirs.close()
        try:
            ours.send((call.function, call.arguments | further))
            yield Worker(process, ours, log)
        finally:
            process.kill()
            process.wait()


def _serve(connection: Connection) -> None:
    function, arguments = connection.recv()
    act, runtime = resolve_name(f"{__package__}.runtimes.{function}")(**arguments) or (None, None)
    connection.send(runtime)
    while act:
        request = connection.recv()
        started = time.perf_counter()
        actions = act(*request)
        connection.send((actions, time.perf_counter() - started, resident_bytes("VmHWM")))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
