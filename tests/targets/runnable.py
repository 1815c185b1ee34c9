"""The tiny checkpoints, given the few values that vla.cpp has built in."""

import json
from functools import partial

import torch
from safetensors.torch import load_file

from tests.support import checkpoints, groot, policies
from tests.support.running import edit_json


def change_weights(file, change):
    tensors = {name: values.clone() for name, values in load_file(file).items()}
    checkpoints.save(tensors | change(tensors), file)


def edit_section(file, section, **changes):
    edit_json(file, **{section: json.loads(file.read_text())[section] | changes})


def set_mode(path, mode):
    for file in path.glob("policy_*.json"):
        file.write_text(file.read_text().replace("MEAN_STD", mode).replace("QUANTILES", mode))
    return path


def smolvla(path, **config):
    policies.smolvla(path, **config)
    edit_section(path / "backbone/config.json", "text_config", rms_norm_eps=1e-5)
    table = "model.vlm_with_expert.vlm.model.text_model.embed_tokens.weight"
    change_weights(path / "model.safetensors", lambda _: {table: torch.randn(49280, 64) / 10})
    return path


def _with_odd_mlps(file, tower):
    """Like the real SigLIP's 4304, a width of 72 is no whole number of blocks."""

    def change(tensors):
        changed = {}
        for name in tensors:
            if tower in name and name.endswith("mlp.fc1.weight"):
                stem, width = name.removesuffix("1.weight"), tensors[name].shape[1]
                changed |= checkpoints.linear(f"{stem}1", 72, width)
                changed |= checkpoints.linear(f"{stem}2", width, 72)
        return changed

    change_weights(file, change)


def pi05(path, **config):
    return pi0(path, type="pi05", **config)


def pi0(path, **config):
    policies.pi0(path, **{"image_resolution": [224, 224]} | config)
    file = path / "model.safetensors"
    change_weights(file, lambda held: {n: torch.randn(256, 64) for n in held if "position" in n})
    _with_odd_mlps(file, "vision_tower")
    return path


def openvla_oft(path):
    checkpoints.openvla(path)
    dino = {
        "mean": [0.484375, 0.455078125, 0.40625],
        "std": [0.228515625, 0.2236328125, 0.224609375],
    }
    siglip = {"mean": [0.5] * 3, "std": [0.5] * 3}
    edit_json(path / "preprocessor_config.json", tvf_normalize_params=[dino, siglip])
    _with_odd_mlps(path / "model-00001-of-00002.safetensors", "fused_featurizer")
    return path


BUILDERS = {
    "smolvla": smolvla,
    "pi0": pi0,
    "pi05": pi05,
    "openvla_oft": openvla_oft,
    "gr00t_n1_7": partial(groot.native, depth=4, head_size=128),
}
