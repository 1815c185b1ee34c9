"""`calib quantize` on a Llama with one layer of Llama-2-7B's size."""

import json
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

from benchmarks.fixtures import WIDTH
from benchmarks.keeping import ROOT, WORK, made
from calib.plugins.formats.bin import append_frames, write_index
from tests.support import checkpoints

_INNER, _FRAMES, _ROWS = 11008, 8, 600


def job() -> list[str]:
    """The command's keys. The layer and its set are built once."""
    folder = made(WORK / "one-llama-layer", _build)
    keys = [f"set={folder}/set.bin", f"checkpoint={folder}/model", "attention=bidirectional"]
    return [*keys, "type=Q4_K_M", f"llama_cpp={_program() or 'null'}"]


def _build(scratch: Path) -> None:
    folder = checkpoints.openvla(scratch / "model", oft=False)
    shapes = {f"layers.0.self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    shapes |= {f"layers.0.mlp.{name}_proj": (_INNER, WIDTH) for name in ("gate", "up")}
    shapes |= {"layers.0.mlp.down_proj": (WIDTH, _INNER), "embed_tokens": (32064, WIDTH)}
    tensors = {name: torch.randn(shape).div_(64).bfloat16() for name, shape in shapes.items()}
    for name in ("layers.0.input_layernorm", "layers.0.post_attention_layernorm", "norm"):
        tensors[name] = torch.ones(WIDTH)
    for path in folder.glob("model*"):
        path.unlink()
    named = {f"language_model.model.{name}.weight": value for name, value in tensors.items()}
    named["language_model.lm_head.weight"] = tensors["embed_tokens"].clone()
    save_file(named, folder / "model.safetensors")
    config = {"model_type": "openvla", "text_config": {"num_hidden_layers": 1}}
    (folder / "config.json").write_text(json.dumps(config))
    frames = np.random.default_rng(0).normal(size=(_FRAMES, _ROWS, WIDTH))
    append_frames(scratch / "set.bin", _FRAMES, list(frames))
    write_index(scratch / "set.bin", [_ROWS] * _FRAMES, WIDTH)


def _program() -> str | None:
    return shutil.which("llama-quantize") or shutil.which(ROOT / ".llama/bin/llama-quantize")
