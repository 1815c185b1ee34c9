"""Prints a line for each ROW: its bytes, error, processor minutes, memory and success.

A ROW is `calib KEY=VALUE…`, `nearest TYPE`, `imatrix TYPE`, `autoround BITS GROUP [STEPS]` or
`onnxruntime`, whose error alone is measured here. With target=onnx, a row is judged in that folder.
ggml's encoder must be at hand (docs/types.md), and AUTOROUND_PYTHON must name an interpreter that
has auto-round and calib. Rows that were made before are only judged, unless they are calib's
and its code has changed. It ends with a plot of all.
"""

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

import calib
from benchmarks.keeping import WORK, todays_code
from benchmarks.peers.runtimes.graphs import policy_of
from benchmarks.peers.runtimes.in_onnxruntime import open_graphs
from calib.files.arrays import Array
from calib.files.checkpoint import Checkpoint
from calib.files.fingerprints import fingerprint
from calib.files.publishing import written_whole
from calib.policy.policy import Policy
from calib.quantize.measures import kl, relative_error
from calib.quantize.sweep_plot import plot_sweep, sweep_figures
from calib.sets.calibration_set import CalibrationSet

_CALIBRATION = ("sampler.part=calibration", "sampler.frames=128", "holdout_frames=0")


def make(row: str, job: list[str], work: Path) -> Path:
    """With a process and a cache of its own, so that time and memory are the row's alone."""
    tool, *keys = shlex.split(row)
    folder = work / fingerprint(row, job, tool == "calib" and todays_code())[:12]
    job = [*job, f"cache_dir={folder / 'cache'}"]
    if not (folder / "spent.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        python = os.environ["AUTOROUND_PYTHON"] if tool == "autoround" else sys.executable
        module = "benchmarks.quantizers.making"
        subprocess.run([python, "-m", module, folder, tool, json.dumps([job, keys])], check=True)
    return folder


def result_in(folder: Path) -> Path:
    return next(path for name in ("graphs", "onnx", "policy") if (path := folder / name).exists())


def load(location: Path) -> Policy:
    if location.name == "graphs":
        return policy_of(location.with_name("policy"), open_graphs(location, threads=1))
    return calib.load_policy(location, unpack=True)


def answers(location: Path, samples: CalibrationSet, cache: Path) -> list[Array]:
    file = cache / f"{fingerprint(str(location), samples.fingerprint())[:12]}.npy"
    if not file.exists():
        found = np.stack(load(location).act_on(samples))
        with written_whole(file) as draft, draft.open("wb") as opened:
            np.save(opened, found)
    return list(np.load(file))


def mean_kl(rough: list[Array], exact: list[Array]) -> float:
    return float(kl(np.concatenate(rough), np.concatenate(exact)).mean())


def success(folder: Path, original: str, simulator: list[str]) -> dict[str, Any]:
    evaluation = calib.evaluate_policy(
        *(*simulator, "unpack=true", "overwrite=true", "wandb.mode=disabled"),
        model={"checkpoint": result_in(folder)},
        baseline=original,
        output_dir=folder,
    )
    return evaluation.document()


def line(row: str, figures: dict[str, Any], errors: list[float]) -> str:
    cells = [row, f"{figures['bits']:.2f} bits", f"{figures['bytes'] / 1e6:.1f} MB"]
    cells += [f"{error:.4f}" for error in errors]
    cells += [f"{figures['seconds'] / 60:.1f} min", f"{figures['peak_bytes'] / 1e9:.1f} GB"]
    if played := figures.get("success"):
        low, high = played["interval"]
        cells += [f"{played['success_rate']:.1%} ({low:.0%} to {high:.0%})"]
        cells += [played["comparison"]["summary"]]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    parser.add_argument("data", type=shlex.split, help="keys that choose the dataset")
    parser.add_argument("rows", nargs="+", metavar="ROW")
    parser.add_argument("--keys", type=shlex.split, default=[], help="for every row")
    parser.add_argument("--holdout", type=shlex.split, action="append", help="a sampler's keys")
    parser.add_argument("--simulator", type=shlex.split, help="keys of calib evaluate")
    asked = parser.parse_args()
    job = [f"model.checkpoint={asked.checkpoint}", *asked.data, "wandb.mode=disabled"]
    work = WORK / "quantizers" / Checkpoint(asked.checkpoint).describe()["fingerprint"][:12]
    holdouts = [
        calib.collect(
            *("model=auto", "dataset=auto", *job, "content=observations", "format=safetensors"),
            *("sampler.part=holdout", *keys, f"output_dir={work / fingerprint(job, keys)[:12]}"),
        )
        for keys in asked.holdout or [["sampler.frames=64"]]
    ]
    exact = [answers(Path(asked.checkpoint), samples, work) for samples in holdouts]
    plotted = []
    for row in asked.rows:
        folder = make(row, [*job, *_CALIBRATION, *asked.keys], work)
        figures = json.loads((folder / "spent.json").read_text())
        measure = mean_kl if figures["answer"] == "logits" else relative_error
        rough = [answers(result_in(folder), samples, folder) for samples in holdouts]
        if asked.simulator:
            figures["success"] = success(folder, asked.checkpoint, asked.simulator)
            figures["success_rate"] = figures["success"]["success_rate"]
        print(line(row, figures, list(map(measure, rough, exact))), flush=True)
        figures["bits_per_weight"] = figures["bits"]
        figures["relative_action_error"] = relative_error(rough[0], exact[0])
        plotted.append(sweep_figures(figures) | {"overrides": row.split()[0]})
    plot_sweep(plotted, work / "size_against_error.png")


if __name__ == "__main__":
    main()
