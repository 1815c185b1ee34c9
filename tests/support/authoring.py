"""What a plugin's author has: a package that is installed, a recording and a checkpoint."""

import csv
import json
import shutil
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from calib.base import registry
from calib.files.code import fingerprint_code
from tests.support import datasets
from tests.support.running import ROOT

EXAMPLE = ROOT / "examples/plugin"
HEADER = ["step", "task", "state_x", "state_y", "action_x", "action_y", "action_grip"]
PATCHWORK = {
    "model_type": "patchwork",
    "text_config": {
        "hidden_size": 32,
        "intermediate_size": 64,
        "vocab_size": 400,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "initializer_range": 0.2,
    },
    "cameras": ["front"],
    "chunk": 2,
    "image_size": 16,
    "patch_size": 8,
    "state": {"mean": [1, 0], "std": [2, 1]},
    "action": {"mean": [0, 0.5, 0.5], "std": [0.25, 1, 2]},
}


@contextmanager
def installed(source, folder):
    """A copy of a package, as `pip install -e` leaves it. Gives the folder of its modules."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info"))
    project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    info = folder / "calib_example-1.0.0.dist-info"
    datasets.write(info / "METADATA", b"Name: calib-example\nVersion: 1.0.0\n")
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n" + "".join(f"{name} = {target}\n" for name, target in entries.items())
            for group, entries in project["entry-points"].items()
        )
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)  # Its stamps count whole seconds.
        restart()
        try:
            yield folder / "calib_example"
        finally:
            restart()


def restart():
    """Forget what a new process would not know of the package."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "calib_example"]:
        del sys.modules[name]
    registry._entries.cache_clear()
    fingerprint_code.cache_clear()


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new, 1))
    restart()


def rows_of(episode, length=4):
    task = datasets.TASKS[episode % 2]
    return [[step, task, episode, step / 4, -step / 8, 0.5, step % 2] for step in range(length)]


def frame_of(episode, step):
    return np.random.default_rng([episode, step]).integers(0, 256, (16, 24, 3), np.uint8)


def recording(root, episodes=3):
    for episode in range(episodes):
        folder = Path(root) / f"episode_{episode}"
        (folder / "front").mkdir(parents=True)
        with (folder / "steps.csv").open("w", newline="") as file:
            csv.writer(file, lineterminator="\n").writerows([HEADER, *rows_of(episode)])
        for step in range(4):
            Image.fromarray(frame_of(episode, step)).save(folder / f"front/{step}.png")
    return Path(root)


def patchwork(path):
    """Random weights for the example's policy, which fit `recording`."""
    import torch
    from transformers import LlamaConfig, LlamaModel

    from tests.support import checkpoints

    torch.manual_seed(0)
    path.mkdir(parents=True)
    (path / "config.json").write_text(json.dumps(PATCHWORK))
    checkpoints.tokenizer(path, [])
    tensors = LlamaModel(LlamaConfig(**PATCHWORK["text_config"])).state_dict(prefix="llama.")
    for layer in (("patch_proj", 32, 192), ("state_proj", 32, 2), ("action_head", 6, 32)):
        tensors |= checkpoints.linear(*layer)
    checkpoints.save(tensors, path / "model.safetensors")
    return path
