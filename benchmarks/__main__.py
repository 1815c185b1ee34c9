"""Prints the rows of docs/performance.md: `python -m benchmarks [PART…]`. Linux only."""

import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import baseline, fixtures
from benchmarks.processes import command_seconds, watch
from calib.base.runtime import resolve_runtime
from calib.contracts.sample import token_rows
from calib.sets.rewrite import convert
from calib.sets.verify import require_intact
from tests.support.sets import bfloat16, write_set


def row(work: str, measured: str, target: str = "") -> None:
    print(f"| {work} | {measured} | {target} |", flush=True)


def job(data: Path, output: Path, *overrides: str) -> list[str]:
    places = [
        f"model.checkpoint={fixtures.openvla()}",
        f"dataset.path={data}",
        f"output_dir={output}",
    ]
    return ["model=openvla", "dataset=libero_spatial", *places, "overwrite=true", *overrides]


def embedding(scratch: Path) -> None:
    runtime = resolve_runtime("auto", "auto", "auto")

    def run(frames: int, *overrides: str) -> list[str]:
        return job(
            fixtures.libero(), scratch, "sampler=uniform", f"sampler.frames={frames}", *overrides
        )

    watch(*run(1))  # Fills the file cache and the index.
    first = median(watch(*run(2)).first_frame_seconds or 0 for _ in range(3))
    few = watch(*run(20))
    many = watch(*run(200), baseline=baseline.plain_frame(fixtures.openvla(), runtime))
    plain = many.baseline_seconds
    assert many.frame_seconds and plain and first
    rate, best = (
        baseline.FRAME_GFLOP / many.frame_seconds,
        baseline.matrix_gflops(runtime.torch_dtype),
    )
    row(f"Baseline, {runtime.dtype} on {runtime.device}", f"{plain:.2f} s a frame")
    row(
        "Whole pipeline",
        f"{many.frame_seconds:.2f} s a frame: {plain / many.frame_seconds:.2f}×",
        "1.35×",
    )
    row("Against the machine's matrix rate", f"{rate:.0f} of {best:.0f} GFLOP/s")
    row("Start to first embedded frame", f"{first:.1f} s", "8 s")
    peaks = f"{few.peak_bytes / 1e9:.2f} GB, {many.peak_bytes / 1e9:.2f} GB"
    row(
        "Peak memory at 20 and 200 frames",
        f"{peaks}: {many.peak_bytes / few.peak_bytes - 1:+.0%}",
        "3 GB, +10%",
    )


def float32(scratch: Path) -> None:
    plain = baseline.plain_frame(fixtures.openvla(), resolve_runtime("auto", "float32", 1))
    options = ["sampler=uniform", "sampler.frames=21", "dtype=float32"]
    run = watch(*job(fixtures.libero(), scratch, *options), baseline=plain)
    assert run.frame_seconds and run.baseline_seconds
    ratio = run.baseline_seconds / run.frame_seconds
    row(
        "Whole pipeline in float32", f"{run.frame_seconds:.2f} s a frame: {ratio:.2f}× its baseline"
    )


def targets(scratch: Path) -> None:
    options = ["targets_only=true", "model.statistics=dataset", "sampler.frames_per_episode=-1"]
    for episodes in (10, 40):
        arguments = job(fixtures.libero(), scratch, *options, f"sampler.episodes={episodes}")
        runs = [watch(*arguments, CALIB_CACHE=str(scratch / f"{episodes}-{n}")) for n in range(5)]
        run = sorted(runs, key=lambda run: run.seconds)[2]
        assert not run.imported_torch
        measured = f"{run.seconds:.1f} s, {run.peak_bytes / 1e6:.0f} MB"
        row(f"`targets_only`, {episodes} of 40 × 120 steps, cold index", measured, "3.5 s, 400 MB")


def indexing(scratch: Path) -> None:
    for count in (5_000, 50_000):
        options = [
            "dry_run=true",
            "targets_only=true",
            "model.num_images=1",
            f"sampler.episodes={count // 10}",
        ]
        arguments = job(fixtures.many_episodes(count), scratch, *options)
        cold, warm = (
            watch(*arguments, CALIB_CACHE=str(scratch / "cache")).seconds for _ in range(2)
        )
        row(
            f"Index {count:,} episodes and plan a tenth",
            f"{cold:.1f} s cold, {warm:.1f} s cached",
            "linear",
        )


def files(scratch: Path) -> None:
    """Everything here ends with the data on the disk, so the copy is flushed too.

    A conversion is compared with copying the larger of its two sets, which is the `bin` one.
    """
    rows = bfloat16(np.random.default_rng(0).normal(size=(600, fixtures.WIDTH)))
    samples = [
        token_rows(np.arange(600), np.zeros(600), "bidirectional") | {"inputs_embeds": rows}
    ] * 128

    def copy(folder: Path) -> None:
        for path in shutil.copytree(folder, scratch / "out").iterdir():
            with path.open("r+b") as file:
                os.fsync(file.fileno())

    def timed(work: Callable[..., object], *arguments: object) -> float:
        """The best of several: the kernel takes up to ten times as long for the same write."""
        times = []
        for _ in range(7):
            shutil.rmtree(scratch / "out", ignore_errors=True)
            os.sync()
            times.append(baseline.seconds_once(work, *arguments))
        return min(times)

    sets = {name: write_set(scratch / name, samples, name) for name in ("bin", "safetensors")}
    copies = {name: timed(copy, made.path) for name, made in sets.items()}
    for (name, made), other in zip(sets.items(), reversed(sets), strict=True):
        copying = copies[name]
        ratios = [
            timed(write_set, scratch / "out", samples, name) / copying,
            timed(require_intact, made.metadata_path) / copying,
            timed(convert, made, scratch / "out", other) / copies["bin"],
        ]
        size = sum(path.stat().st_size for path in made.path.iterdir()) / 1e9
        measured = ", ".join(f"{ratio:.2f}×" for ratio in ratios)
        row(
            f"Write, verify and convert `{name}` ({size:.2f} GB; a copy takes {copying:.2f} s)",
            measured,
            "2×",
        )


def commands(scratch: Path) -> None:
    watch(*job(fixtures.libero(), scratch, "targets_only=true"))
    times = [
        command_seconds(*arguments) for arguments in (["--help"], ["list"], ["inspect", scratch])
    ]
    row("`--help`, `list`, `inspect`", ", ".join(f"{time:.2f} s" for time in times), "1 s")


def layer(scratch: Path) -> None:
    from benchmarks.layer import quantize_one_layer

    row("Quantize one layer of Llama-2-7B's size", quantize_one_layer(scratch), "6 GB")


PARTS = {
    part.__name__: part for part in (embedding, float32, targets, indexing, files, commands, layer)
}

if __name__ == "__main__":
    fixtures.WORK.mkdir(parents=True, exist_ok=True)
    print("| Work | Measured | Target |\n|---|---|---|")
    for name in sys.argv[1:] or PARTS:
        with tempfile.TemporaryDirectory(dir=fixtures.WORK) as folder:
            PARTS[name](Path(folder))
