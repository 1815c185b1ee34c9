"""Each family at its real widths, with random weights under the released names.

A family's function writes the checkpoint's small files, and returns the shapes for `write_random`.
"""

import json
import math
import re
import struct
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from safetensors.torch import load_file

from calib.files.documents import read_json
from tests.support import checkpoints, groot, policies
from tests.support.running import edit_json

Shapes = dict[str, tuple[int, ...]]
TOWERS = {"featurizer": (1024, 4096, 24), "fused_featurizer": (1152, 4304, 27)}
"""The width, the inner width and the depth of each of OpenVLA's."""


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


def smolvla(folder: Path, layers: int = 2, side: int = 512, **keys: Any) -> Shapes:
    """With so many layers in each of its three stacks."""
    sizes = {"num_vlm_layers": layers, "resize_imgs_with_padding": [side, side]}
    policies.smolvla(folder, **sizes | {"chunk_size": 50, "num_steps": 10} | keys)
    text: dict[str, Any] = {"num_hidden_layers": layers, "vocab_size": 49280, "head_dim": 64}
    text |= {"num_attention_heads": 15, "num_key_value_heads": 5, "model_type": "llama"}
    text["rms_norm_eps"] = 1e-5
    vision = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": layers}
    backbone = transformers.Idefics3Config(
        vision_config=vision | {"num_attention_heads": 12, "image_size": 512, "patch_size": 16},
        text_config=text | {"hidden_size": 960, "intermediate_size": 2560},
        scale_factor=4,
        pad_token_id=0,
    )
    policies.write(folder, {"backbone/config.json": backbone.to_dict()})
    root = "model.vlm_with_expert"
    expert = transformers.LlamaConfig(**text, hidden_size=720, intermediate_size=2048)
    shapes = _shapes(f"{root}.vlm", transformers.Idefics3ForConditionalGeneration, backbone)
    shapes |= _shapes(f"{root}.lm_expert", transformers.LlamaModel, expert)
    del shapes[f"{root}.lm_expert.embed_tokens.weight"]
    for layer, name in product(range(1, layers, 2), "kv"):  # Cross-attention reads the KV cache.
        shapes[f"{root}.lm_expert.layers.{layer}.self_attn.{name}_proj.weight"] = 320, 320
    return shapes | _widened(folder, "model.(action|state)", {48: 720, 96: 1440, 64: 960})


def eo1(folder: Path) -> Shapes:
    """Two layers of each stack."""
    text = {"intermediate_size": 11008, "num_attention_heads": 16}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16}
    config = _as_wide_qwen(policies.eo1(folder), text, vision, [16, 24, 24])
    edit_json(folder / "config.json", action_chunk_size=16, num_denoise_steps=10)
    whole = _shapes(
        "vlm_backbone", transformers.Qwen2_5_VLModel, transformers.Qwen2_5_VLConfig(**config)
    )
    shapes = {name.replace("language_model", "model"): shape for name, shape in whole.items()}
    return shapes | _widened(folder, "action|state", {64: 2048, 128: 4096})


def rynnvalue(folder: Path) -> Shapes:
    """Two layers of each stack."""
    text = {"intermediate_size": 6144, "num_attention_heads": 16, "head_dim": 128}
    vision = {"hidden_size": 1024, "intermediate_size": 4096, "num_heads": 16}
    config = _as_wide_qwen(policies.rynnvalue(folder), text, vision, [24, 20, 20])
    shapes = _shapes("model", transformers.Qwen3VLModel, transformers.Qwen3VLConfig(**config))
    return shapes | _widened(folder, ".*value_head", {128: 4096})


def _as_wide_qwen(
    folder: Path, text: dict[str, Any], vision: dict[str, Any], sections: list[int]
) -> dict[str, Any]:
    tiny = read_json(folder / "config.json")
    rope = tiny["text_config"]["rope_parameters"] | {"mrope_section": sections}
    wide = {
        "text_config": tiny["text_config"] | text | {"hidden_size": 2048, "rope_parameters": rope},
        "vision_config": tiny["vision_config"] | vision | {"out_hidden_size": 2048},
    }
    edit_json(folder / "config.json", **wide)
    edit_json(folder / "preprocessor_config.json", max_pixels=2**16)
    return wide


def openvla(folder: Path) -> Shapes:
    """OpenVLA-OFT with three blocks in each tower, and a Llama a quarter as wide, of two layers."""
    folder.rmdir()
    checkpoints.openvla(folder, width=1024)
    shapes = {
        name: tower_shape(name, tuple(tensor.shape)) if "featurizer" in name else tensor.shape
        for shard in folder.glob("*.safetensors")
        for name, tensor in load_file(shard).items()
    }
    for path in folder.glob("model*"):
        path.unlink()
    shapes |= {"projector.fc1.weight": (8704, 2176), "projector.fc1.bias": (8704,)}
    return shapes | {"projector.fc2.weight": (1024, 8704)}


def tower_shape(name: str, tiny: tuple[int, ...]) -> tuple[int, ...]:
    """The real shape of a tensor of a tiny OpenVLA's towers."""
    width, inner, _ = TOWERS[name.split(".")[1]]
    shape = [{32: width, 96: 3 * width}.get(size, size) for size in tiny]
    if "mlp.fc1" in name or name.endswith("mlp.fc2.weight"):
        shape[0 if "fc1" in name else 1] = inner
    return tuple(shape)


def _widened(folder: Path, names: str, sizes: dict[int, int]) -> Shapes:
    """Those tensors of a tiny checkpoint whose names match, with some of their sizes replaced."""
    tensors = load_file(folder / "model.safetensors")
    own = filter(re.compile(names).match, tensors)
    return {name: tuple(sizes.get(size, size) for size in tensors[name].shape) for name in own}


def _shapes(path: str, kind: Any, config: Any) -> Shapes:
    with torch.device("meta"):
        return {f"{path}.{name}": tuple(v.shape) for name, v in kind(config).state_dict().items()}


def write_random(path: Path, shapes: Shapes) -> None:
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
