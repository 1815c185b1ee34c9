"""What an episode of Meta-World costs with an ONNX policy, and with its original at the release.

Each run is a whole `calib evaluate` on one thread. A run of one episode for each task is taken from
a longer one, which leaves the further episodes without the imports and the loading. Less time on
the clock than on the processor shows that rendering overlaps acting.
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
from benchmarks.keeping import RELEASE, ROOT, source_at

_TASKS = 4


def seconds_a_run(source: Path, checkpoint: Path, episodes: int) -> tuple[float, float]:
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
        return processor, time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.episodes", description=__doc__)
    parser.add_argument("original", type=Path)
    parser.add_argument("onnx", type=Path)
    parser.add_argument("--episodes", type=int, default=15, help="further ones of each task")
    asked = parser.parse_args()
    print("| Policy | Processor time | On the clock | The short run, on the clock |")
    print("|---|---|---|---|")
    for label, source, checkpoint in (
        (f"The original, at {RELEASE}", source_at(RELEASE), asked.original),
        ("The ONNX policy", ROOT, asked.onnx),
    ):
        short, long = (
            seconds_a_run(source, checkpoint.resolve(), 1 + more) for more in (0, asked.episodes)
        )
        processor, clock = (
            (after - before) / (_TASKS * asked.episodes)
            for before, after in zip(short, long, strict=True)
        )
        print(f"| {label} | {processor:.2f} s | {clock:.2f} s | {short[1]:.0f} s |", flush=True)


if __name__ == "__main__":
    main()
