"""pi0, pi0.5 and GR00T at their real sizes, with random weights under the released names.

    python -m benchmarks.real_sizes [set] [quantize] [onnx] [pi0] [pi05] [groot]

A set is made from the whole model. Quantizing gets the real widths with few layers, and rounds one
block of each part by the default method. `onnx` exports the whole model with method=plain, and then
acts in a process of its own. A checkpoint takes up to 8 GB of TMPDIR, and its export 11 GB more.
"""

import json
import math
import resource
import struct
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.processes import watch
from calib.contracts.tensor_index import PARTS
from calib.files.compact import MANIFEST, read_manifest
from calib.nn.network import Network
from calib.policy.recognition import open_model
from calib.quantize.policy.recipe import matrix_blocks
from tests.support import datasets, groot, policies
from tests.support.running import edit_json

Shapes = dict[str, tuple[int, ...]]
_FRAMES = {"set": 2, "quantize": 1, "onnx": 1}
_ACTING = """
import sys, time, numpy as np, calib
from benchmarks.processes import resident_bytes
policy = calib.load_policy(sys.argv[1])
images = dict.fromkeys(policy.cameras, np.full((256, 256, 3), 99, np.uint8))
for _ in range(2):
    start = time.process_time()
    policy.act(images, np.zeros(8), "pick up the bowl")
print(f"{resident_bytes('VmHWM') / 1e9:.2f} GB, {time.process_time() - start:.1f} CPU s a call")
"""


def pi0(folder: Path, is_whole: bool) -> Shapes:
    """The last language layer gives only keys and values, so a short model has two."""
    policies.pi0(folder, image_resolution=[224, 224], chunk_size=50, num_inference_steps=10)
    gemma: dict[str, Any] = {"num_hidden_layers": 18 if is_whole else 2, "head_dim": 256}
    gemma |= {"num_attention_heads": 8, "num_key_value_heads": 1, "vocab_size": 257152}
    siglip = transformers.SiglipVisionConfig(
        hidden_size=1152,
        intermediate_size=4304,
        num_hidden_layers=27 if is_whole else 1,
        num_attention_heads=16,
        patch_size=14,
    )
    siglip.vision_use_head = False
    root = "model.paligemma_with_expert"
    vlm, tower = f"{root}.paligemma.model", "vision_tower.vision_model"
    shapes = _shapes(f"{vlm}.{tower}", transformers.SiglipVisionModel, siglip)
    for path, owner, width, inner in (
        (f"{vlm}.language_model", "paligemma", 2048, 16384),
        (f"{root}.gemma_expert.model", "gemma_expert", 1024, 4096),
    ):
        config = transformers.GemmaConfig(hidden_size=width, intermediate_size=inner, **gemma)
        shapes |= _shapes(path, transformers.GemmaModel, config)
        shapes[f"{root}.{owner}.lm_head.weight"] = shapes.pop(f"{path}.embed_tokens.weight")
    for name, shape in {
        f"{vlm}.multi_modal_projector.linear": (2048, 1152),
        **{f"model.{name}_proj": (1024, 32) for name in ("state", "action_in")},
        "model.action_time_mlp_in": (1024, 2048),
        "model.action_time_mlp_out": (1024, 1024),
        "model.action_out_proj": (32, 1024),
    }.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


def pi05(folder: Path, is_whole: bool) -> Shapes:
    """pi0, with the flow's time in the expert's norms and the state in the prompt."""
    shapes = pi0(folder / "pi0", is_whole)
    policies.pi05(folder, image_resolution=[224, 224], chunk_size=50, num_inference_steps=10)
    norms = [name for name in shapes if "gemma_expert" in name and "norm" in name]
    layers = {name.replace("weight", "dense"): (3072, 1024) for name in norms}
    layers |= dict.fromkeys(("model.time_mlp_in", "model.time_mlp_out"), (1024, 1024))
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    of_pi0 = (*norms, "model.state_proj", "model.action_time_mlp")
    return {name: shape for name, shape in shapes.items() if not name.startswith(of_pi0)}


def gr00t(folder: Path, is_whole: bool) -> Shapes:
    """A short model keeps one deepstack level, and a flow block of either kind of attention."""
    layers, heads = (
        16 if is_whole else 1,
        {"num_attention_heads": 32, "positional_embeddings": None},
    )
    sizes: dict[str, Any] = {
        **{"backbone_embedding_dim": 2048, "input_embedding_dim": 1536, "hidden_size": 1024},
        **{"max_state_dim": 132, "max_action_dim": 132, "action_horizon": 40, "max_seq_len": 1024},
        **{"select_layer": layers, "num_inference_timesteps": 4},
        "vl_self_attention_cfg": heads
        | {"attention_head_dim": 64, "num_layers": 4 if is_whole else 1},
        "diffusion_model_cfg": heads
        | {"attention_head_dim": 48, "num_layers": 32 if is_whole else 2},
    }
    groot.native(folder, **sizes)
    groot.describe(folder, {"libero_sim": groot.robot(chunk=16)}, shortest_image_edge=256)
    text: dict[str, Any] = {
        **{"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": layers},
        **{"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151936},
        "rope_parameters": {"rope_type": "default", "rope_theta": 5e6},
    }
    vision: dict[str, Any] = {
        **{"hidden_size": 1024, "intermediate_size": 4096, "out_hidden_size": 2048},
        "depth": 24 if is_whole else 1,
        "deepstack_visual_indexes": [5, 11, 17] if is_whole else [0],
    }
    edit_json(folder / "backbone/config.json", text_config=text, vision_config=vision)
    edit_json(folder / "backbone/preprocessor_config.json", min_pixels=2**16, max_pixels=2**24)
    config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision)
    return _shapes("backbone.model.model", transformers.Qwen3VLModel, config) | groot.head_shapes(
        sizes
    )


def _shapes(path: str, kind: Any, config: Any) -> Shapes:
    with torch.device("meta"):
        return {f"{path}.{name}": tuple(v.shape) for name, v in kind(config).state_dict().items()}


def _write(path: Path, shapes: Shapes) -> None:
    """In bfloat16. One buffer is repeated, since drawing billions takes minutes."""
    drawn = torch.randn(2**23, generator=torch.Generator().manual_seed(0)) / 50
    noise, ones = (v.bfloat16().view(torch.int16).numpy() for v in (drawn, drawn[: 2**14] + 1))
    header, end = {}, 0
    for name, shape in shapes.items():
        span = [end, end := end + 2 * math.prod(shape)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": span}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    random = np.random.default_rng(0)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for name, shape in shapes.items():
            values = (
                ones
                if len(shape) == 1 and name.endswith("weight")
                else noise[random.integers(2**20) :]
            )
            for left in range(math.prod(shape), 0, -len(values)):
                file.write(values[:left].data)


def measure(name: str, job: str, scratch: Path) -> str:
    folder, output = scratch / "checkpoint", scratch / "output"
    shapes = _MODELS[name](folder, job != "quantize")
    _write(folder / "model.safetensors", shapes)
    network = open_model({"plugin": "auto", "checkpoint": str(folder)}).network()
    data = datasets.rlds(scratch / "data", datasets.episodes(2, side=256))
    keys = [f"model.checkpoint={folder}", "dataset=libero_spatial", f"dataset.path={data}"]
    keys += [f"sampler.frames={_FRAMES[job]}", f"output_dir={output}"]
    if job == "quantize":
        (recipe := scratch / "recipe.json").write_text(json.dumps(_one_block_each(network)))
        keys = ["quantize", *keys, "holdout_frames=0", f"recipe={recipe}"]
    if job == "onnx":
        keys = ["quantize", *keys, "holdout_frames=1", "target=onnx", "method=plain"]
    before = _children_seconds()
    run = watch(*keys, "model=auto", CALIB_CACHE=str(scratch / "cache"))
    weights = sum(map(math.prod, shapes.values()))
    figures = f"{weights:,} weights, {run.peak_bytes / 1e9:.2f} GB"
    figures += f", {_children_seconds() - before:.0f} CPU s, frames: {_FRAMES[job]}"
    if job == "set":
        return figures
    if job == "onnx":
        acting = subprocess.check_output(
            [sys.executable, "-c", _ACTING, output / "onnx"], text=True
        )
        return f"{figures}; acting: {acting.strip()}"
    tensors = network.tensors
    held = read_manifest(output / "policy" / MANIFEST).tensors
    return f"{figures}, rounded {dict(Counter(tensors.part(n) for n in held if held[n].type))}"


def _one_block_each(network: Network) -> dict[str, str | None]:
    """The last stack's first block stands for the head."""
    recipe: dict[str, str | None] = {network.tensors.table: None}
    for part in PARTS:
        blocks = matrix_blocks(network, [part])
        firsts = [block for block in blocks.values() if block.endswith(".0")]
        chosen = (firsts or list(blocks.values()))[-1]
        recipe |= {name: "Q4_0" for name in blocks if name.startswith(f"{chosen}.")}
    return recipe


def _children_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


_MODELS = {"pi0": pi0, "pi05": pi05, "groot": gr00t}

if __name__ == "__main__":
    for job in [j for j in _FRAMES if j in sys.argv] or _FRAMES:
        for name in [n for n in _MODELS if n in sys.argv] or _MODELS:
            with tempfile.TemporaryDirectory() as scratch:
                print(f"{name}, {job}: {measure(name, job, Path(scratch))}", flush=True)
