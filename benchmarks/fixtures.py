"""Real-sized inputs with random contents. They are built once, under outputs/benchmarks."""

import json
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from calib.plugins.datasets.demo import demonstration
from calib.plugins.datasets.rlds.writer import Steps, write_rlds
from tests.support import checkpoints

WORK = Path("outputs/benchmarks").absolute()
SUITE = "libero_spatial_no_noops"
WIDTH = 4096
_TOWERS = {"featurizer": (1024, 4096, 24), "fused_featurizer": (1152, 4304, 27)}


def openvla() -> Path:
    """openvla-7b's towers, projector and token table. Its Llama is never run, and is tiny."""
    folder = WORK / "openvla"
    if (folder / "complete").exists():
        return folder
    checkpoints.openvla(folder)
    shard, index = folder / "model-00001-of-00002.safetensors", "model.safetensors.index.json"
    tensors = {}
    for name, tiny in load_file(shard).items():
        tower = re.match(r"vision_backbone\.(\w+)\.", name)
        if tower and "blocks.0" in name:
            for block in range(_TOWERS[tower[1]][2]):
                tensors[name.replace("blocks.0", f"blocks.{block}")] = _tower_tensor(name, tiny)
        elif tower and "blocks" not in name:
            tensors[name] = _tower_tensor(name, tiny)
    for number, shape in enumerate([(8704, 2176), (WIDTH, 8704), (WIDTH, WIDTH)], start=1):
        tensors[f"projector.fc{number}.weight"] = _random(shape)
        tensors[f"projector.fc{number}.bias"] = _random(shape[:1])
    tensors["language_model.model.embed_tokens.weight"] = _random((32064, WIDTH))
    save_file(tensors, shard)
    (folder / index).write_text(json.dumps({"weight_map": dict.fromkeys(tensors, shard.name)}))
    (folder / "config.json").write_text(json.dumps({"model_type": "openvla", "text_config": {}}))
    proprio = {"fc1.weight": _random((WIDTH, 8)), "fc2.weight": _random((WIDTH, WIDTH))}
    proprio |= {f"fc{number}.bias": _random((WIDTH,)) for number in (1, 2)}
    torch.save(proprio, folder / "proprio_projector--1_checkpoint.pt")
    (folder / "complete").touch()
    return folder


def _tower_tensor(name: str, tiny: torch.Tensor) -> torch.Tensor:
    width, inner, _ = _TOWERS[name.split(".")[1]]
    shape = [{32: width, 96: 3 * width}.get(size, size) for size in tiny.shape]
    if "mlp.fc1" in name or name.endswith("mlp.fc2.weight"):
        shape[0 if "fc1" in name else 1] = inner
    return _random(tuple(shape)) + (".norm" in name and name.endswith("weight"))


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    return (torch.randn(shape) / 50).bfloat16()


def libero() -> Path:
    """40 episodes of 120 steps, with two 256 × 256 cameras whose JPEGs are as large as LIBERO's."""
    folder = WORK / "libero"
    if not (folder / SUITE / "1.0.0/features.json").exists():
        scenes = [_enlarged(demonstration(seed), seed) for seed in range(8)]
        write_rlds(folder / SUITE / "1.0.0", "libero_spatial", scenes * 5, shards=16)
    return folder


def _enlarged(steps: Steps, seed: int) -> Steps:
    rows = np.linspace(0, len(steps["action"]) - 1, 120).astype(int)
    grain = np.random.default_rng(seed).integers(-3, 4, (256, 256, 1))
    result = {"language_instruction": [steps["language_instruction"][0]] * 120}
    for key, values in steps.items():
        if isinstance(values, np.ndarray) and values.dtype == np.uint8:
            frames = [Image.fromarray(frame).resize((256, 256)) for frame in values[rows]]
            result[key] = (np.stack(frames) + grain).clip(0, 255).astype(np.uint8)
        elif isinstance(values, np.ndarray):
            result[key] = values[rows]
    return result


def many_episodes(count: int) -> Path:
    """Short episodes of 100 tasks, so that the cost is per episode and not per byte."""
    folder = WORK / f"episodes-{count}"
    if not (folder / SUITE / "1.0.0/features.json").exists():
        signals = {"action": np.zeros((8, 7)), "observation/state": np.zeros((8, 8))}
        signals["observation/image"] = np.zeros((8, 8, 8, 3), np.uint8)
        episodes = [
            {**signals, "language_instruction": [f"task {n % 100}"] * 8} for n in range(count)
        ]
        write_rlds(folder / SUITE / "1.0.0", "libero_spatial", episodes, shards=count // 250)
    return folder
