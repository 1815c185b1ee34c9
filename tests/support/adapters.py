"""LoRA as peft saves it, beside the ordinary checkpoint that it amounts to."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

WEIGHTS, ADAPTER = "model.safetensors", "adapter_model.safetensors"
PEFT = "base_model.model."
RANK, ALPHA = 4, 6


def tensors_of(folder):
    files = sorted(folder.glob("model*.safetensors"))
    return {name: values.clone() for file in files for name, values in load_file(file).items()}


def without_weights(source, folder):
    return shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))


def with_tensors(source, folder, tensors):
    contiguous = {name: values.contiguous() for name, values in tensors.items()}
    save_file(contiguous, without_weights(source, folder) / WEIGHTS)
    return folder


def trained(tensors, layers=r"q_proj|v_proj|to_q|fc1|qkv|patch_embed(ding|\.proj)"):
    """Random factors for these layers, and the tensors with those merged in."""
    torch.manual_seed(1)
    factors, merged = {}, dict(tensors)
    for name, weight in tensors.items():
        if re.search(rf"\.({layers})\.weight$", name):
            down = torch.randn(RANK, *weight.shape[1:]) * weight.float().std()
            up = torch.randn(len(weight), RANK) / 8
            layer = name.removesuffix("weight")
            factors[f"{layer}lora_A.weight"] = down
            factors[f"{layer}lora_B.weight"] = up.view(*up.shape, *[1] * (weight.ndim - 2))
            merged[name] = weight.float() + ALPHA / RANK * torch.tensordot(up, down, 1)
    return factors, merged


def save_adapter(folder, base, factors, **settings):
    folder.mkdir(exist_ok=True)
    save_file({PEFT + name: values for name, values in factors.items()}, folder / ADAPTER)
    usual = {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA}
    usual["base_model_name_or_path"] = str(base)
    (folder / "adapter_config.json").write_text(json.dumps(usual | settings))
    return folder


def fine_tune(base, root, **settings):
    """A run's folder with an adapter in place of the weights, and its merged twin."""
    factors, merged = trained(tensors_of(base))
    run = save_adapter(without_weights(base, root / "run"), base, factors, **settings)
    return run, with_tensors(base, root / "twin", merged)


def as_peft_model(tensors, factors):
    """The state dict of the model while peft still wraps it."""
    whole = {name.replace(".weight", ".default.weight"): v for name, v in factors.items()}
    for name, values in tensors.items():
        layer, _, kind = name.rpartition(".")
        is_wrapped = f"{layer}.lora_A.weight" in factors
        whole[f"{layer}.base_layer.{kind}" if is_wrapped else name] = values
    return {PEFT + name: values for name, values in whole.items()}
