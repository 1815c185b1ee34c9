"""Real-sized inputs with random contents. They are built once, under outputs/benchmarks."""

import json
import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from benchmarks.checkpoints import TOWERS, tower_shape
from benchmarks.keeping import WORK, made
from calib.plugins.datasets.demo import demonstration
from calib.plugins.datasets.rlds.writer import Steps, write_rlds
from tests.support import checkpoints

SUITE = "libero_spatial_no_noops"
WIDTH = 4096


def openvla() -> Path:
    """openvla-7b's towers, projector and token table. Its Llama is never run, and is tiny."""
    return made(WORK / "openvla-towers", _write_openvla) / "model"


def _write_openvla(parent: Path) -> None:
    folder = checkpoints.openvla(parent / "model")
    shard, index = folder / "model-00001-of-00002.safetensors", "model.safetensors.index.json"
    tensors = {}
    for name, tiny in load_file(shard).items():
        tower = re.match(r"vision_backbone\.(\w+)\.", name)
        if tower and "blocks.0" in name:
            for block in range(TOWERS[tower[1]][2]):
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


def _tower_tensor(name: str, tiny: torch.Tensor) -> torch.Tensor:
    shape = tower_shape(name, tuple(tiny.shape))
    return _random(shape) + (".norm" in name and name.endswith("weight"))


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    return (torch.randn(shape) / 50).bfloat16()


def libero() -> Path:
    """40 episodes of 120 steps, with two 256 × 256 cameras whose JPEGs are as large as LIBERO's."""
    folder = WORK / "libero"
    if not (folder / SUITE / "1.0.0/features.json").exists():
        scenes = [scene(seed) for seed in range(8)]
        write_rlds(folder / SUITE / "1.0.0", "libero_spatial", scenes * 5, shards=16)
    return folder


def scene(seed: int, length: int = 120) -> Steps:
    """An episode of the demo, enlarged, and with a camera's grain."""
    steps = demonstration(seed)
    rows = np.linspace(0, len(steps["action"]) - 1, length).astype(int)
    grain = np.random.default_rng(seed).integers(-3, 4, (256, 256, 1))
    result = {"language_instruction": [steps["language_instruction"][0]] * length}
    for key, values in steps.items():
        if isinstance(values, np.ndarray) and values.dtype == np.uint8:
            frames = [Image.fromarray(frame).resize((256, 256)) for frame in values[rows]]
            result[key] = (np.stack(frames) + grain).clip(0, 255).astype(np.uint8)
        elif isinstance(values, np.ndarray):
            result[key] = values[rows]
    return result
