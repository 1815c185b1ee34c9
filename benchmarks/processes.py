"""Runs calib in a process of its own, and measures it from outside."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

_BATCHES_BETWEEN_PAUSES = 5
# Says when each batch is done. Peak memory is read here, since a child inherits its parent's.
_WATCHED = """
import atexit, pathlib, re, sys
from calib.cli.main import main
from calib.job.producer import Producer
embed = Producer._embed_batch
def watched(self, batch):
    result = embed(self, batch)
    print("batch", len(batch), flush=True)
    return result
Producer._embed_batch = watched
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print("peak", re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
atexit.register(lambda: print("torch", int("torch" in sys.modules)))
main(sys.argv[1:])
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    imported_torch: bool
    first_frame_seconds: float | None
    frame_seconds: float | None
    """From the end of the first batch to the end of the process, so writing is included."""
    baseline_seconds: float | None


def watch(
    *arguments: object,
    baseline: Callable[[], object] | None = None,
    python: str = sys.executable,
    **environment: str,
) -> Measured:
    """Every few batches the process is paused to time `baseline`, so both meet the same load."""
    facts: dict[str, int] = {}
    batches: list[tuple[float, int]] = []
    pauses: list[float] = []
    started = time.perf_counter()
    # Another release must not import this one from the working folder.
    outside = [] if python == sys.executable else ["-P"]
    with _running(python, *outside, "-c", _WATCHED, *arguments, **environment) as process:
        for key, _, value in (line.partition(" ") for line in process.stdout or ()):
            if key in ("peak", "torch"):
                facts[key] = int(value)
            elif key == "batch":
                batches.append((time.perf_counter() - started, int(value)))
                if baseline and len(batches) % _BATCHES_BETWEEN_PAUSES == 0:
                    pauses.append(_paused_for(baseline, process))
    seconds = time.perf_counter() - started - sum(pauses)
    later = sum(count for _, count in batches[1:])
    return Measured(
        seconds,
        1024 * facts["peak"],
        bool(facts["torch"]),
        batches[0][0] if batches else None,
        (seconds - batches[0][0]) / later if later else None,
        sum(pauses) / len(pauses) if pauses else None,
    )


def resident_bytes(field: str = "VmRSS") -> int:
    """Of this process. VmHWM is the peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _paused_for(work: Callable[[], object], process: subprocess.Popen[str]) -> float:
    started = time.perf_counter()
    process.send_signal(signal.SIGSTOP)
    try:
        work()
    finally:
        process.send_signal(signal.SIGCONT)
    return time.perf_counter() - started


@contextmanager
def _running(*arguments: object, **environment: str) -> Iterator[subprocess.Popen[str]]:
    # Bytecode is cached, as it is for an installed package.
    env = os.environ | {"WANDB_MODE": "disabled", "PYTHONDONTWRITEBYTECODE": ""} | environment
    command = list(map(str, arguments))
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            yield process
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
