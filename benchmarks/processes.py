"""Runs calib in a process of its own, and measures it from outside."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass

# Notes when each batch is done. Peak memory is read here, since a child inherits its parent's.
_WATCHED = """
import atexit, pathlib, re, sys, time
from calib.cli.main import main
from calib.job.production import Producer
embed = Producer._embed_batch
def watched(self, batch):
    result = embed(self, batch)
    print("batch", time.time(), len(batch))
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


def watch(*arguments: object, **environment: str) -> Measured:
    started = time.time()
    lines = [line.split() for line in _run("-c", _WATCHED, *arguments, **environment).splitlines()]
    ended = time.time()
    facts = {line[0]: int(line[1]) for line in lines if line[:1] in (["peak"], ["torch"])}
    batches = [(float(line[1]), int(line[2])) for line in lines if line[:1] == ["batch"]]
    later = sum(count for _, count in batches[1:])
    return Measured(
        ended - started,
        1024 * facts["peak"],
        bool(facts["torch"]),
        batches[0][0] - started if batches else None,
        (ended - batches[0][0]) / later if later else None,
    )


def command_seconds(*arguments: object) -> float:
    """The median of five."""
    times = []
    for _ in range(5):
        started = time.perf_counter()
        _run("-m", "calib", *arguments)
        times.append(time.perf_counter() - started)
    return sorted(times)[2]


def _run(*arguments: object, **environment: str) -> str:
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        # Bytecode is cached, as it is for an installed package.
        env=os.environ | {"WANDB_MODE": "disabled", "PYTHONDONTWRITEBYTECODE": ""} | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    if result.returncode:
        raise SystemExit(result.stderr)
    return result.stdout
