"""Indexing a large LeRobot dataset, and what checking it costs a set of embeddings. Linux only.

`python -m benchmarks.indexing [KEY=VALUE…]`. The keys choose the set's model.
"""

import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from pathlib import Path
from typing import Any
from unittest import mock

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import calib
from benchmarks.processes import watch
from calib.contracts import checks
from calib.contracts.dataset import Dataset
from calib.plugins.datasets.lerobot import LeRobot, audit
from calib.plugins.datasets.video import Video
from tests.support import datasets

STEPS, FPS, SIDE, FRAMES = 10, 10, 256, 64
CAMERAS = ("observation.images.image", "observation.images.wrist_image")
WIDTHS = {"observation.state": 4, "action": 4}
CHECKS: list[tuple[Any, str]] = [
    *((checks, name) for name in vars(checks) if name.startswith(("check_", "rgb_"))),
    *((audit, name) for name in ("audit_totals", "audit_tasks")),
    *((LeRobot, name) for name in ("_audit", "_frames")),
    (Dataset, "require_unchanged"),
    (Video, "_timeline"),
]


def write_dataset(root: Path, episodes: int) -> Path:
    """v3.0 with one data file, a row group for each episode, and one video for each camera."""
    random, rows = np.random.default_rng(0), np.arange(episodes * STEPS)
    columns = {
        **{key: list(random.random((len(rows), n), np.float32)) for key, n in WIDTHS.items()},
        "timestamp": (rows % STEPS / FPS).astype(np.float32),
        "frame_index": rows % STEPS,
        "episode_index": rows // STEPS,
        "index": rows,
        "task_index": rows // STEPS,
    }
    (root / "data/chunk-000").mkdir(parents=True)
    pq.write_table(pa.table(columns), root / "data/chunk-000/file-000.parquet", STEPS)
    numbers, tasks = np.arange(episodes), [f"move block {n}" for n in range(episodes)]
    listed = {"episode_index": numbers, "length": [STEPS] * episodes, "tasks": [[t] for t in tasks]}
    for prefix in ("data", *(f"videos/{camera}" for camera in CAMERAS)):
        listed |= {f"{prefix}/{key}_index": numbers * 0 for key in ("chunk", "file")}
    for camera in CAMERAS:
        listed[f"videos/{camera}/from_timestamp"] = numbers * STEPS / FPS
        _write_video(root / f"videos/{camera}/chunk-000/file-000.mp4", episodes)
    features = {key: {"dtype": "float32", "shape": [n]} for key, n in WIDTHS.items()}
    features |= {camera: {"dtype": "video", "shape": [SIDE, SIDE, 3]} for camera in CAMERAS}
    for name, content in {
        "info.json": {"codebase_version": "v3.0", "fps": FPS, "features": features},
        "tasks.parquet": pa.table({"task_index": numbers, "task": tasks}),
        "episodes/chunk-000/file-000.parquet": pa.table(listed),
    }.items():
        datasets.write(root / "meta" / name, content)
    return root


def _write_video(path: Path, episodes: int) -> None:
    """One episode is encoded, and its packets are repeated."""
    once = path.with_suffix(".once")
    datasets.video(once, datasets.episode(0, STEPS, side=SIDE)["observation/image"], FPS)
    with av.open(str(once)) as source, av.open(str(path), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux() if packet.size]
        for episode in range(episodes):
            for packet in packets:
                shift, copy = episode * STEPS * (packet.duration or 0), av.Packet(bytes(packet))
                copy.pts, copy.dts = (packet.pts or 0) + shift, (packet.dts or 0) + shift
                copy.stream, copy.time_base = stream, packet.time_base
                copy.is_keyframe, copy.duration = packet.is_keyframe, packet.duration
                target.mux(copy)
    once.unlink()


@contextmanager
def timing_checks() -> Iterator[list[float]]:
    """The CPU seconds of each call of a check that is not within another."""
    spent: list[float] = []
    running: list[object] = []

    def timed(check: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(check)
        def call(*arguments: Any) -> Any:
            started = time.thread_time()
            running.append(check)
            try:
                return check(*arguments)
            finally:
                running.pop()
                spent.append(0 if running else time.thread_time() - started)

        return call

    with ExitStack() as patches:
        for owner, name in CHECKS:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        yield spent


def main(scratch: Path, model: list[str]) -> None:
    for episodes, target in ((1_000, ""), (10_000, "15 s, 400 MB")):
        root = write_dataset(scratch / str(episodes), episodes)
        run = watch("inspect", root, CALIB_CACHE=str(scratch / "inspected"))
        seconds = f"{run.seconds:.1f} s ({run.processor_seconds:.1f} s of CPU)"
        memory = f"{run.peak_bytes / 1e6:.0f} MB"
        print(f"| Inspect {episodes:,} episodes | {seconds}, {memory} | {target} |")
    os.environ["CALIB_CACHE"] = str(scratch / "collected")
    job = ["dataset=auto", f"dataset.path={root}", "sampler=uniform", f"sampler.frames={FRAMES}"]
    started = time.process_time()
    with timing_checks() as spent:
        calib.collect(*job, f"output_dir={scratch}/set", *model)
    whole = time.process_time() - started
    share = f"{sum(spent):.2f} of {whole:.0f} s of CPU: {sum(spent) / whole:.1%}"
    print(f"| Checks, in a first set of {FRAMES} frames from those | {share} | 3% |")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1:])
