"""What an episode of Meta-World costs with an ONNX policy, and with its original at the release.

Each figure is a whole `calib evaluate` on one thread, with its imports and loading, divided by its
episodes. Less time on the clock than on the processor shows that rendering overlaps acting.
"""

import argparse
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.features.timing import processor_seconds
from benchmarks.fixtures import WORK
from benchmarks.keeping import RELEASE, made, unpack_commit

_TASKS = 4


def seconds_an_episode(source: Path, checkpoint: Path, episodes: int) -> tuple[float, float]:
    """On the processor and on the clock, for the calib in the folder `source`."""
    with TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "calib", "evaluate", f"model.checkpoint={checkpoint}"]
        command += ["simulator=metaworld", f"simulator.episodes={episodes}", "baseline=null"]
        command += ["device=cpu", "wandb.mode=disabled", f"output_dir={scratch}/output"]
        command += [] if source.name == RELEASE else ["threads=1"]
        settings = {"CALIB_CACHE": scratch, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(source)}
        run = partial(subprocess.run, env=os.environ | settings, stdout=sys.stderr, check=True)
        started = time.perf_counter()
        processor = processor_seconds(partial(run, command, cwd=source))
        clock = time.perf_counter() - started
    return processor / (_TASKS * episodes), clock / (_TASKS * episodes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.episodes", description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("--episodes", type=int, default=10, help="of each task")
    asked = parser.parse_args()
    release = made(WORK / RELEASE, partial(unpack_commit, RELEASE))
    print("| Policy | Processor time | On the clock |\n|---|---|---|")
    for label, source, checkpoint in (
        (f"The original, at {RELEASE}", release, asked.original),
        ("The ONNX policy", Path(__file__).parents[1], asked.onnx),
    ):
        processor, clock = seconds_an_episode(source, checkpoint.resolve(), asked.episodes)
        print(f"| {label} | {processor:.2f} s | {clock:.2f} s |", flush=True)
