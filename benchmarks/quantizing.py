"""The processor time, peak memory and error of `calib quantize`, today and at an earlier commit.

    OMP_NUM_THREADS=1 python -m benchmarks.quantizing [JOB ...]

Each run is the whole command, in a process of its own and with an empty cache. The first three jobs
are of --checkpoint. `7b-policy` is OpenVLA-OFT with one of its 32 layers, and `7b-gguf` is such a
layer as a GGUF file, llama-quantize's time included. Both have random weights.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.keeping import RELEASE, ROOT, WORK, source_at

_OF_THE_CHECKPOINT = ("type=Q4_0", "bits=3", "target=onnx")
_LAYERS = {"7b-policy": "benchmarks.full_size", "7b-gguf": "benchmarks.layer"}


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    error: float | None

    def __str__(self) -> str:
        error = "" if self.error is None else f", error {self.error:.3g}"
        return f"{self.seconds:.0f} s, {self.peak_bytes / 1e9:.1f} GB{error}"


def run(source: Path, keys: list[str]) -> Run | None:
    """None if that calib refuses the job. Its messages go to the standard error."""
    with TemporaryDirectory(dir=WORK) as scratch:
        places = f"output_dir={scratch}/out", f"cache_dir={scratch}/cache"
        command = [sys.executable, "-m", "calib", "quantize", *keys, *places, "wandb.mode=disabled"]
        environment = os.environ | {"PYTHONPATH": str(source), "CALIB_CACHE": f"{scratch}/cache"}
        with subprocess.Popen(command, cwd=source, env=environment, stdout=sys.stderr) as process:
            _, status, usage = os.wait4(process.pid, 0)
        if status:
            return None
        (figures,) = Path(scratch, "out").glob("*_quality.json")
        error = json.loads(figures.read_text()).get("relative_action_error")
    return Run(usage.ru_utime + usage.ru_stime, 1024 * usage.ru_maxrss, error)


def _layer_job(name: str) -> list[str]:
    return list(import_module(_LAYERS[name]).job())


def main() -> None:
    jobs = [*_OF_THE_CHECKPOINT, *_LAYERS]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", default=jobs, metavar="JOB", help=", ".join(jobs))
    parser.add_argument("--checkpoint", type=Path, default=Path("outputs/toy"))
    parser.add_argument("--dataset", type=Path, default=ROOT / "examples/policy/dataset")
    parser.add_argument("--against", default=RELEASE, metavar="COMMIT")
    parser.add_argument("--only", choices=("earlier", "today"))
    asked = parser.parse_args()
    earlier = source_at(asked.against)
    given = f"model.checkpoint={asked.checkpoint.absolute()}"
    print(f"| Job | At {asked.against} | Today | Share of the time |\n|---|---|---|---|")
    for job in asked.jobs:
        keys = [given, f"dataset.path={asked.dataset.absolute()}", *job.split()]
        if job in _LAYERS:
            with ProcessPoolExecutor(1) as apart:  # A child inherits its parent's peak memory.
                keys = apart.submit(_layer_job, job).result()
        then = None if asked.only == "today" else run(earlier, keys)
        now = None if asked.only == "earlier" else run(ROOT, keys)
        share = f"{now.seconds / then.seconds:.2f}" if then and now else ""
        print(f"| `{job}` | {then or ''} | {now or ''} | {share} |", flush=True)


if __name__ == "__main__":
    main()
