"""OpenVLA-OFT's real widths with one layer of 32: python -m benchmarks.full_size [KEY=VALUE…].

Each step of `calib quantize` is measured, and what the other layers and the real towers would add
to it is counted from their shapes. The weights are random.
"""

import json
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file

import calib
from benchmarks.fixtures import WIDTH
from benchmarks.keeping import WORK, made
from benchmarks.processes import resident_bytes
from calib.quantize.policy import pipeline
from calib.quantize.policy.measuring import Measuring
from calib.quantize.policy.rounding import Rounding
from tests.support import checkpoints, datasets

_INNER, _LAYERS, _FRAMES, _BATCH, _ROWS = 11008, 32, 8, 6, 600
_LAYER_WEIGHTS, _TOWER_WEIGHTS, _TOWER_BLOCKS = 202e6, 780e6, 49
_LAYER_WIDTHS, _TOWER_WIDTH = 42.5e3 + 7 * 1024, 1152


def _write_checkpoint(parent: Path) -> None:
    """The towers are tiny. A block of the real ones has under a tenth of a layer's weights."""
    folder = checkpoints.openvla(parent / "model")

    def widened(name: str, tiny: torch.Tensor) -> torch.Tensor:
        if "vision_backbone" in name or "projector.fc1" in name:
            return tiny
        shape = [{16: WIDTH, 32: WIDTH, 64: _INNER, 224: 7 * WIDTH}.get(n, n) for n in tiny.shape]
        is_gain = len(shape) == 1 and name.endswith("weight")
        return (torch.randn(shape) / shape[-1] ** 0.5 + is_gain).bfloat16()

    tensors = {}
    for shard in folder.glob("model*"):
        tensors |= load_file(shard) if shard.suffix == ".safetensors" else {}
        shard.unlink()
    one_layer = {name: widened(name, t) for name, t in tensors.items() if "layers.1." not in name}
    save_file(one_layer, folder / "model.safetensors")
    for module in folder.glob("*.pt"):
        torch.save({name: widened(name, t) for name, t in torch.load(module).items()}, module)
    config = {"model_type": "openvla", "text_config": {"num_hidden_layers": 1}}
    (folder / "config.json").write_text(json.dumps(config))


def job() -> list[str]:
    """The command's keys. The checkpoint and its dataset are built once."""
    data = made(WORK / "one-layer-data", lambda folder: datasets.rlds(folder / "data")) / "data"
    model = made(WORK / "one-layer-policy", _write_checkpoint) / "model"
    keys = [f"model.checkpoint={model}", "dataset=libero_spatial", f"dataset.path={data}"]
    return [*keys, f"sampler.frames={_FRAMES}", "holdout_frames=2", "parts=[language]"]


def measured(title: str, step: Callable[..., Any], added: float) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        peaks, done = [resident_bytes()], threading.Event()

        def sample() -> None:
            while not done.wait(0.02):
                peaks.append(resident_bytes())

        threading.Thread(target=sample, daemon=True).start()
        started, processor = time.perf_counter(), time.process_time()
        result = step(*arguments)
        done.set()
        times = f"{time.perf_counter() - started:.0f} s | {time.process_time() - processor:.0f} s"
        memory = f"{max(peaks) / 1e9:.1f} GB | {(max(peaks) + added) / 1e9:.1f} GB"
        print(f"| {title} | {times} | {memory} |", flush=True)
        return result

    return run


def main(*keys: str) -> None:
    others = _LAYERS - 1
    kept_rows = 4 * _BATCH * (others * _ROWS * WIDTH + _TOWER_BLOCKS * 512 * _TOWER_WIDTH)
    sketches = 2 * 32 * _BATCH * (others * _LAYER_WIDTHS + _TOWER_BLOCKS * 12 * _TOWER_WIDTH)
    packed = (others * _LAYER_WEIGHTS + _TOWER_WEIGHTS) * 20 / 32  # Q4_0, laid out for its kernel
    for owner, name, title, added in [
        (pipeline, "measure_sensitivity", "Gradients", kept_rows + sketches),
        (Rounding, "run", "Rounding", 0),
        (Measuring, "headline", "The report", packed),
        (Measuring, "explanations", "The errors by part", 0),
    ]:
        setattr(owner, name, measured(title, getattr(owner, name), added))
    print("| Step | Time | Processor time | Peak memory | Projected at full size |")
    with TemporaryDirectory(dir=WORK) as scratch:
        places = f"output_dir={scratch}/out", f"cache_dir={scratch}/cache"
        calib.quantize_policy(*job(), *keys, *places, "wandb.mode=disabled")


if __name__ == "__main__":
    WORK.mkdir(parents=True, exist_ok=True)
    main(*sys.argv[1:])
