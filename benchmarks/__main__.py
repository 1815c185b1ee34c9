"""Prints the rows of docs/performance.md. Linux only."""

import argparse
import os
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import baseline, fixtures
from benchmarks.processes import Measured, command_seconds, watch
from calib.base.runtime import resolve_runtime
from calib.contracts.sample import token_rows
from calib.files.fingerprints import fingerprint
from calib.sets.rewrite import convert
from calib.sets.verify import require_intact
from tests.support.sets import bfloat16, write_set

OPTIONS = argparse.Namespace()


def row(work: str, measured: str, target: str = "") -> None:
    print(f"| {work} | {measured} | {target} |", flush=True)


def job(data: Path, output: Path, *overrides: str) -> list[str]:
    places = [
        f"model.checkpoint={fixtures.openvla()}",
        f"dataset.path={data}",
        f"output_dir={output}",
    ]
    return ["model=openvla", "dataset=libero_spatial", *places, "overwrite=true", *overrides]


def frames(scratch: Path, count: int) -> list[str]:
    overrides = ["sampler=uniform", f"sampler.frames={count}", f"dtype={OPTIONS.dtype}"]
    return job(fixtures.libero(), scratch, *overrides)


def in_turn(measure: Callable[[str], Measured], runs: int) -> list[list[Measured]]:
    """The runs of this code, then of the release that it is held against. The first only warms."""
    pythons = [sys.executable, *filter(None, [OPTIONS.against])]
    rounds = [[measure(python) for python in pythons] for _ in range(1 + runs)]
    return [list(own) for own in zip(*rounds[1:], strict=True)]


def beside(own: float, *other: float) -> str:
    return f"{own:.1f} s" + "".join(f": {own / time:.2f} of {time:.1f} s" for time in other)


def embedding(scratch: Path) -> None:
    runtime = resolve_runtime("auto", OPTIONS.dtype, "auto")
    few = watch(*frames(scratch, 20))
    many = watch(
        *frames(scratch, OPTIONS.frames), baseline=baseline.plain_frame(fixtures.openvla(), runtime)
    )
    plain = many.baseline_seconds
    assert many.frame_seconds and plain
    rate, best = (
        baseline.FRAME_GFLOP / many.frame_seconds,
        baseline.matrix_gflops(runtime.torch_dtype),
    )
    row(f"The plain towers, {runtime.dtype} on {runtime.device}", f"{plain:.2f} s a frame")
    row(
        "Whole pipeline",
        f"{many.frame_seconds:.2f} s a frame: {plain / many.frame_seconds:.2f}×",
        "1.35×",
    )
    row("Against torch's plain matrix rate", f"{rate:.0f} of {best:.0f} GFLOP/s")
    peaks = f"{few.peak_bytes / 1e9:.2f} GB, {many.peak_bytes / 1e9:.2f} GB"
    row(
        f"Peak memory at 20 and {OPTIONS.frames} frames",
        f"{peaks}: {many.peak_bytes / few.peak_bytes - 1:+.0%}",
        "3 GB in bfloat16, +10%",
    )


def start(scratch: Path) -> None:
    def run(python: str) -> Measured:
        own = scratch / fingerprint(python)
        return watch(*frames(own, 1), python=python, CALIB_CACHE=str(own / "cache"))

    times = [median(one.first_frame_seconds or 0 for one in runs) for runs in in_turn(run, 5)]
    row("Start to first embedded frame", beside(*times), "8 s")


def targets(scratch: Path) -> None:
    options = ["targets_only=true", "model.statistics=dataset", "sampler.frames_per_episode=-1"]

    def run(episodes: int, python: str) -> Measured:
        own = Path(tempfile.mkdtemp(dir=scratch))
        arguments = job(fixtures.libero(), own / "set", *options, f"sampler.episodes={episodes}")
        return watch(*arguments, python=python, CALIB_CACHE=str(own / "cache"))

    for episodes in (10, 40):
        sides = in_turn(partial(run, episodes), 9)
        assert not any(one.imported_torch for one in sides[0])
        times = beside(*(median(one.seconds for one in runs) for runs in sides))
        measured = f"{times}; {max(one.peak_bytes for one in sides[0]) / 1e6:.0f} MB"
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
    part.__name__: part for part in (embedding, start, targets, indexing, files, commands, layer)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--frames", type=int, default=200, help="of the longer run")
    parser.add_argument("--dtype", default="auto", help="in which frames are embedded")
    parser.add_argument(
        "--against", metavar="PYTHON", help="with the same packages, and another calib"
    )
    parser.parse_args(namespace=OPTIONS)
    fixtures.WORK.mkdir(parents=True, exist_ok=True)
    print("| Work | Measured | Target |\n|---|---|---|")
    for name in OPTIONS.parts or PARTS:
        with tempfile.TemporaryDirectory(dir=fixtures.WORK) as folder:
            PARTS[name](Path(folder))
