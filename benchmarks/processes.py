"""Runs calib in a process of its own, and measures it from outside."""

import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

# Says when each batch is done. Peak memory is read here, since a child inherits its parent's.
_WATCHED = """
import atexit, pathlib, re, sys
from calib.cli.main import main
from calib.job.producer import Producer
embed = Producer._embed_batch
def watched(self, batch):
    result = embed(self, batch)
    print("batch", flush=True)
    return result
Producer._embed_batch = watched
status = pathlib.Path("/proc/self/status")
atexit.register(lambda: print("peak", re.search(r"VmHWM:\\s*(\\d+)", status.read_text())[1]))
main(sys.argv[1:])
"""


@dataclass(frozen=True)
class Measured:
    seconds: float
    processor_seconds: float
    peak_bytes: int
    first_frame_seconds: float | None


def watch(*arguments: object, **environment: str) -> Measured:
    # Bytecode is cached, as it is for an installed package.
    env = os.environ | {"WANDB_MODE": "disabled", "PYTHONDONTWRITEBYTECODE": ""} | environment
    command = [sys.executable, "-c", _WATCHED, *map(str, arguments)]
    started, before, peak, first = time.perf_counter(), children_seconds(), 0, None
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(
            command, env=env, stdout=subprocess.PIPE, stderr=log, text=True
        ) as run:
            for line in run.stdout or ():
                if line.startswith("peak "):
                    peak = 1024 * int(line.split()[1])
                elif line == "batch\n" and first is None:
                    first = time.perf_counter() - started
        if run.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return Measured(time.perf_counter() - started, children_seconds() - before, peak, first)


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def resident_bytes(field: str = "VmRSS") -> int:
    """Of this process. VmHWM is the peak."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])
