"""Tiny checkpoints of the flow-matching policies and RynnValue, in the real layouts."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import linear, norm, save, tokenizer
from tests.support.running import edit_json

CAMERAS = ("image", "wrist_image")
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_OPENPI_STATISTICS = ("mean", "std", "q01", "q99")
TRAINED_BY_0_4 = {"dataset": {}, "policy": {}, "steps": 100, "use_policy_training_preset": True}
"""A train_config.json without the settings that later versions added."""
QWEN_TOKENS = [
    *("<|im_start|>", "<|im_end|>", "<|image_pad|>", "<|video_pad|>", "<|vla|>"),
    *(f"<|{a}_{b}|>" for a in ("vision", "action", "state") for b in ("start", "pad", "end")),
]


def write(path, files):
    for name, content in files.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text(json.dumps(content))


def statistics(width, reach=2.0):
    """Those of the test datasets' values, which lie within ±2, or of a multiple of them."""
    shares = {"min": -1, "q01": -0.9, "mean": 0.05, "q99": 0.9, "max": 1, "std": 0.4}
    return {name: torch.linspace(1, 1.2, width) * reach * share for name, share in shares.items()}


def write_statistics(path, state, action, files=("pre", "post")):
    tensors = {f"observation.state.{name}": values for name, values in state.items()}
    tensors |= {f"action.{name}": values for name, values in action.items()}
    for file in files:
        save_file(tensors, path / f"{file}.safetensors")


def set_step(path, name, **config):
    """Add a step to the preprocessor, or change the settings of one."""
    steps = json.loads((path / "policy_preprocessor.json").read_text())["steps"]
    if not any(step["registry_name"] == name for step in steps):
        steps.append({"registry_name": name, "config": {}})
    next(step for step in steps if step["registry_name"] == name)["config"].update(config)
    write(path, {"policy_preprocessor.json": {"steps": steps}})


def rename_cameras(path, **slots):
    renames = {f"observation.images.{a}": f"observation.images.{b}" for a, b in slots.items()}
    set_step(path, "rename_observations_processor", rename_map=renames)


def set_cameras(path, *cameras, state=8):
    """`state` is the width that `config.json` claims."""
    edit_json(path / "config.json", input_features=_inputs(cameras, state))


def _inputs(cameras, state):
    inputs = {f"observation.images.{c}": {"type": "VISUAL", "shape": [3, 32, 32]} for c in cameras}
    return inputs | {"observation.state": {"type": "STATE", "shape": [state]}}


def _lerobot(path, config, cameras, state, action, mode):
    torch.manual_seed(0)
    features = {
        "input_features": _inputs(cameras, state),
        "output_features": {"action": {"type": "ACTION", "shape": [action]}},
    }
    modes = {"norm_map": {"VISUAL": "IDENTITY", "STATE": mode, "ACTION": mode}}
    renaming = {"registry_name": "rename_observations_processor", "config": {"rename_map": {}}}
    before, after = (
        {
            "registry_name": f"{un}normalizer_processor",
            "config": modes,
            "state_file": f"{file}.safetensors",
        }
        for un, file in (("", "pre"), ("un", "post"))
    )
    write(
        path,
        {
            "config.json": {"chunk_size": 4, **features, **config},
            "policy_preprocessor.json": {"steps": [renaming, before]},
            "policy_postprocessor.json": {"steps": [after]},
        },
    )
    write_statistics(path, statistics(state), statistics(action))


def _named(prefix, tensors):
    return {prefix + name: value for name, value in tensors.items()}


def _action_rows(width):
    rows = linear("action_in_proj", width, 32) | linear("action_time_mlp_in", width, 2 * width)
    return rows | linear("action_time_mlp_out", width, width)


def smolvla(path, cameras=CAMERAS, state=8, action=7, **config):
    """Its backbone's files are in `path / "backbone"`, which its configuration names."""
    from transformers import (
        Idefics3Config,
        Idefics3ForConditionalGeneration,
        LlamaConfig,
        LlamaModel,
    )

    own = {"type": "smolvla", "vlm_model_name": str(path / "backbone"), "num_vlm_layers": 2}
    own |= {"resize_imgs_with_padding": [32, 32], "num_steps": 2}
    _lerobot(path, own | config, cameras, state, action, "MEAN_STD")
    sizes = _SIZES | {"num_attention_heads": 4, "initializer_range": 0.1}
    text = sizes | {"model_type": "llama", "vocab_size": 416, "num_key_value_heads": 2}
    backbone = Idefics3Config(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        text_config=text,
        scale_factor=2,
        pad_token_id=0,
    )
    write(path, {"backbone/config.json": backbone.to_dict()})
    tokenizer(path / "backbone", ["<fake_token_around_image>", "<global-img>"])
    expert = LlamaModel(LlamaConfig(**text | {"hidden_size": 48, "head_dim": 16})).state_dict()
    del expert["embed_tokens.weight"]
    expert |= {f"layers.1.self_attn.{name}_proj.weight": torch.randn(32, 32) / 6 for name in "kv"}
    vlm = Idefics3ForConditionalGeneration(backbone).state_dict()
    tensors = _named("vlm_with_expert.vlm.", vlm) | _named("vlm_with_expert.lm_expert.", expert)
    tensors |= _action_rows(48) | linear("state_proj", 64, 32) | linear("action_out_proj", 32, 48)
    save(_named("model.", tensors), path / "model.safetensors")
    return path


def pi05(path, cameras=CAMERAS, state=8, action=7, **config):
    return pi0(path, cameras, state, action, **{"type": "pi05"} | config)


def pi0(path, cameras=CAMERAS, state=8, action=7, **config):
    from transformers import GemmaConfig, GemmaModel, SiglipVisionConfig, SiglipVisionModel

    own = {"type": "pi0", "image_resolution": [28, 28], "num_inference_steps": 2} | config
    is_pi05 = own["type"] == "pi05"
    _lerobot(path, own, cameras, state, action, "QUANTILES" if is_pi05 else "MEAN_STD")
    tokenizer(path, ["<pad>", "<bos>"])
    sizes = _SIZES | {"initializer_range": 0.1, "vocab_size": 416, "head_dim": 16}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 1}
    language, expert = (
        GemmaModel(GemmaConfig(**sizes | {"hidden_size": w})).state_dict() for w in (64, 32)
    )
    del expert["embed_tokens.weight"]
    for name in [name for name in expert if "norm" in name and is_pi05]:
        del expert[name]
        expert |= linear(name.replace("weight", "dense"), 96, 32)
    vision = SiglipVisionConfig(**_SIZES, num_attention_heads=16, image_size=28, patch_size=14)
    vision.vision_use_head = False
    vlm = _named("model.vision_tower.vision_model.", SiglipVisionModel(vision).state_dict())
    vlm["lm_head.weight"] = language.pop("embed_tokens.weight")
    vlm |= _named("model.language_model.", language)
    vlm |= linear("model.multi_modal_projector.linear", 64, 64)
    tensors = _named(
        "paligemma_with_expert.", _named("paligemma.", vlm) | _named("gemma_expert.model.", expert)
    )
    inputs = ("time_mlp_in", "time_mlp_out") if is_pi05 else ("state_proj",)
    tensors |= {} if is_pi05 else _action_rows(32)
    for name in ("action_in_proj", "action_out_proj", *inputs):
        tensors |= linear(name, 32, 32)
    save(_named("model.", tensors), path / "model.safetensors")
    return path


def as_openpi(path, state=8, action=7, asset="me/my_arm", trained_as=None, padded=False):
    """Turns a tiny pi0 or pi0.5 into what openpi's conversion leaves or, given a training config
    as a dictionary, into what its trainer does."""
    for file in [*path.glob("p*.*"), path / "config.json"]:
        file.unlink()
    weights = load_file(path / "model.safetensors")
    save(
        {n.removeprefix("model."): v.clone() for n, v in weights.items()},
        path / "model.safetensors",
    )
    stated = {
        key: {
            n: statistics(width)[n].tolist() + [0] * padded * (32 - width)
            for n in _OPENPI_STATISTICS
        }
        for key, width in (("state", state), ("actions", action))
    }
    write(path, {f"assets/{asset}/norm_stats.json": {"norm_stats": stated}})
    if trained_as is None:
        sizes = {"action_dim": 32, "action_horizon": 10, "paligemma_variant": "gemma_2b"}
        write(path, {"config.json": sizes})
    else:
        torch.save({"global_step": 1, "config": trained_as}, path / "metadata.pt")
        torch.save({"state": {}, "param_groups": []}, path / "optimizer.pt")
    return path


def qwen_files(path, tokens, patch):
    """Writes the tokenizer and the image settings, and returns the language model's settings."""
    torch.manual_seed(0)
    images = {"patch_size": patch, "merge_size": 2, "temporal_patch_size": 2}
    images |= {"min_pixels": 16 * patch**2, "max_pixels": 64 * patch**2}
    write(
        path,
        {"preprocessor_config.json": images | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}},
    )
    tokenizer(path, tokens)
    text = _SIZES | {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 416}
    text |= {"initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 1}
    return text | {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 3, 3]}
    }


def eo1(path, robots=("lab.arm",), action=None):
    """A native checkpoint. `action` replaces the statistics of its robots' actions."""
    from transformers import Qwen2_5_VLConfig, Qwen2_5_VLModel

    text = qwen_files(path, QWEN_TOKENS, 14)
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    vision |= {"initializer_range": 0.1}
    stated = {"observation.state": statistics(8), "action": action or statistics(7)}
    each = {
        "features": {key: {"shape": [len(values["mean"])]} for key, values in stated.items()},
        "stats": {
            key: {n: v.tolist() for n, v in values.items()} for key, values in stated.items()
        },
        "select_video_keys": [f"observation.images.{camera}" for camera in CAMERAS],
        "select_state_keys": ["observation.state"],
        "select_action_keys": ["action"],
    }
    config = {"model_type": "eo1", "text_config": text, "vision_config": vision}
    config |= {"action_chunk_size": 4, "max_action_dim": 32, "num_denoise_steps": 2}
    robot_config = {key: dict.fromkeys(robots, value) for key, value in each.items()}
    write(path, {"config.json": config, "processor_config.json": {"robot_config": robot_config}})
    model = Qwen2_5_VLModel(Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    tensors = _named("vlm_backbone.visual.", model.visual.state_dict())
    tensors |= _named("vlm_backbone.model.", model.language_model.state_dict())
    tensors |= _action_rows(64) | linear("state_proj", 64, 32)
    tensors |= linear("action_out_proj.0", 64, 64) | linear("action_out_proj.2", 32, 64)
    save(tensors, path / "model.safetensors")
    return path


def eo1_for_lerobot(path):
    """The same network in LeRobot's layout, with its backbone's files in `path / "backbone"`."""
    backbone = eo1(path / "backbone")
    sizes = json.loads((backbone / "config.json").read_text())
    own = {"type": "eo1", "vlm_base": str(backbone), "num_denoise_steps": 2}
    own |= {"vlm_config": {key: sizes[key] for key in ("text_config", "vision_config")}}
    _lerobot(path, own | {"max_state_dim": 32, "max_action_dim": 32}, CAMERAS, 8, 7, "MEAN_STD")
    save(_named("model.", load_file(backbone / "model.safetensors")), path / "model.safetensors")
    return path


def rynnvalue(path, **changes):
    from transformers import Qwen3VLConfig, Qwen3VLModel

    text = qwen_files(path, [*QWEN_TOKENS, "<value>", "<relative_value>"], 16) | {"head_dim": 16}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    vision |= {
        "out_hidden_size": 64,
        "deepstack_visual_indexes": [0],
        "num_position_embeddings": 16,
    }
    vision |= {"initializer_range": 0.1}
    repeats = {"value_token_repeat": 2, "relative_value_token_repeat": 2}
    config = {"model_type": "rynn_value_lang", "text_config": text, "vision_config": vision}
    bins = {"support_transform": "symlog", "min_value": 0, "max_value": 512}
    for kind, head in (
        ("value", {"head_type": "bro", "depth": 1}),
        ("relative_value", {"head_type": "linear"}),
    ):
        config |= {f"{kind}_head_config": head, f"{kind}_tokenizer_config": bins}
    write(path, {"config.json": config | repeats | changes, "processor_config.json": repeats})
    tensors = _named(
        "model.", Qwen3VLModel(Qwen3VLConfig(text_config=text, vision_config=vision)).state_dict()
    )
    head = linear("input_layer", 32, 128) | norm("input_norm", 32) | linear("final_layer", 16, 32)
    for number in (1, 2):
        head |= linear(f"blocks.0.fc{number}", 32, 32) | norm(f"blocks.0.ln{number}", 32)
    tensors |= _named("value_heads.0.proj.", head) | linear("relative_value_head.proj", 16, 128)
    save(tensors, path / "model.safetensors")
    return path
