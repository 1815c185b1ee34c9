"""Building a set of OpenVLA's or SmolVLM's frames on a CPU, beside its floor and the plain towers.

    python -m benchmarks.frames [rate] [memory] [start]

With OMP_NUM_THREADS=1 a rate is in processor time, and otherwise by the clock. It runs only on
Linux. These variables limit the libraries to AVX2:

    ONEDNN_MAX_CPU_ISA=AVX2 ATEN_CPU_CAPABILITY=avx2 MKL_ENABLE_INSTRUCTIONS=AVX2
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean, median
from typing import Any
from unittest.mock import patch

import psutil

import calib
from benchmarks import baseline, fixtures, products
from benchmarks.baseline import clock, seconds_once
from benchmarks.keeping import WORK
from benchmarks.processes import watch
from calib.base.runtime import Runtime, resolve_runtime
from calib.job.executor import Local
from calib.job.producer import Producer

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
_PRODUCTS = {"openvla": products.OPENVLA, "smolvlm": products.SMOLVLM}


def job(model: str, runtime: Runtime, frames: int, output: Path) -> list[str]:
    checkpoint = fixtures.openvla() if model == "openvla" else SMOLVLM
    return [
        *(f"model={model}", f"model.checkpoint={checkpoint}"),
        *("device=cpu", f"dtype={runtime.dtype}"),
        *("dataset=libero_spatial", f"dataset.path={fixtures.libero()}"),
        *("sampler=uniform", f"sampler.frames={frames}", f"output_dir={output}", "overwrite=true"),
    ]


def rate(model: str, runtime: Runtime, given: argparse.Namespace, scratch: Path) -> None:
    floor = products.quickest_frame(_PRODUCTS[model], runtime.torch_dtype)
    if model == "openvla":
        plain = baseline.plain_openvla_frame(fixtures.openvla(), runtime)
    else:
        plain = baseline.plain_smolvlm_frame(SMOLVLM, runtime)
    arguments = job(model, runtime, given.frames, scratch)
    whole, others = _in_turn_with([floor, plain], arguments, given.frames // given.pauses)
    own, (least, usual) = whole / given.frames, others
    best = products.gigaflop(_PRODUCTS[model]) / least
    _row(model, runtime, "A frame, decoding and writing included", f"{own:.2f} s", "")
    measured = f"{least:.2f} s, or {best:.0f} GFLOP/s: {least / own:.0%}"
    _row(model, runtime, "Its products alone", measured, "90%")
    _row(model, runtime, "The plain towers", f"{usual:.2f} s: {usual / own:.2f}×", "1×")


def memory(model: str, runtime: Runtime, given: argparse.Namespace, scratch: Path) -> None:
    counts = (max(1, given.frames // 10), given.frames)
    few, many = (watch(*job(model, runtime, count, scratch)).peak_bytes for count in counts)
    measured = f"{few / 1e9:.2f} GB, {many / 1e9:.2f} GB: {many / few - 1:+.0%}"
    work = f"Peak memory at {counts[0]} and {counts[1]} frames"
    _row(model, runtime, work, measured, "3 GB in bfloat16, +10%")


def start(model: str, runtime: Runtime, given: argparse.Namespace, scratch: Path) -> None:
    arguments, cache = job(model, runtime, 1, scratch / "set"), str(scratch / "cache")
    times = [watch(*arguments, CALIB_CACHE=cache).first_frame_seconds or 0 for _ in range(4)]
    _row(model, runtime, "Start to first embedded frame", f"{median(times[1:]):.1f} s", "8 s")


def _in_turn_with(
    others: Sequence[Callable[[], object]], arguments: list[str], every: int
) -> tuple[float, list[float]]:
    """The seconds of a job, and the mean of each other work's. The job is stopped for those after
    `every` few frames, so that all meet the same load."""
    context = get_context("spawn")
    ours, theirs = context.Pipe()
    (child := context.Process(target=_collect, args=(arguments, theirs))).start()
    theirs.close()
    process, rounds, done = psutil.Process(child.pid), [], 0
    while (seconds := ours.recv()) is None:
        done += 1
        if done % every == (every + 1) // 2 % every:
            process.suspend()
            try:
                rounds.append([seconds_once(work) for work in others])
            finally:
                process.resume()
    child.join()
    paused = sum(map(sum, rounds)) if clock is time.perf_counter else 0
    return seconds - paused, [fmean(own) for own in zip(*rounds, strict=True)]


def _collect(arguments: list[str], parent: Connection) -> None:
    """Sends None after each frame, and then the seconds from loaded weights to the finished set."""
    run, embed, started = Local.run, Producer._embed_batch, []

    def loaded_first(executor: Local, producer: Producer, *others: Any) -> Any:
        _ = producer.embedder  # Otherwise the first frames would be decoded while it loads.
        started.append(clock())
        return run(executor, producer, *others)

    def announced(producer: Producer, batch: Any) -> Any:
        embedded = embed(producer, batch)
        parent.send(None)
        return embedded

    with (
        patch.object(Local, "run", loaded_first),
        patch.object(Producer, "_embed_batch", announced),
    ):
        calib.collect(*arguments)
    parent.send(clock() - started[0])


def _row(model: str, runtime: Runtime, work: str, measured: str, target: str) -> None:
    print(f"| {model}, {runtime.dtype} | {work} | {measured} | {target} |", flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (rate, memory, start)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(parts)}")
    parser.add_argument("--models", nargs="+", choices=_PRODUCTS, default=list(_PRODUCTS))
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--pauses", type=int, default=10, help="to time the floor and the towers")
    given = parser.parse_args()
    if not 1 <= given.pauses <= given.frames or not parts.keys() >= set(given.parts):
        parser.error(f"give parts of {', '.join(parts)}, and from one pause to one for each frame")
    os.environ["WANDB_MODE"] = "disabled"
    runtime = resolve_runtime("cpu", given.dtype, "auto")
    WORK.mkdir(parents=True, exist_ok=True)
    print("| Model | Work | Measured | Target |\n|---|---|---|---|")
    for model in given.models:
        for name in given.parts or parts:
            with tempfile.TemporaryDirectory(dir=WORK) as folder:
                parts[name](model, runtime, given, Path(folder))


if __name__ == "__main__":
    main()
