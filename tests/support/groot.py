"""Tiny checkpoints of GR00T N1.7, in NVIDIA's layout and in LeRobot's."""

import json

import torch
from safetensors.torch import load_file

from tests.support import policies
from tests.support.checkpoints import save

PACK = "groot_n1_7_pack_inputs_v1"
RELATIVE = {"rep": "RELATIVE", "type": "NON_EEF", "format": "DEFAULT", "state_key": None}
ABSOLUTE = RELATIVE | {"rep": "ABSOLUTE"}
PICTURES = {"use_albumentations": True, "shortest_image_edge": 64, "crop_fraction": 0.95}
PICTURES |= {"image_target_size": [64, 64], "image_crop_size": [56, 56]}


def head_shapes(config):
    """The action head's tensors, by their released names."""
    shapes, features = {}, config["backbone_embedding_dim"]
    width, hidden = config["input_embedding_dim"], config["hidden_size"]

    def linear(name, outputs, *inputs):
        shapes.update({f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)})

    def block(name, width, seen):
        for matrix, inputs in {"q": width, "k": seen, "v": seen, "out.0": width}.items():
            linear(f"{name}.attn1.to_{matrix}", width, inputs)
        linear(f"{name}.ff.net.0.proj", 4 * width, width)
        linear(f"{name}.ff.net.2", width, 4 * width)

    linear("vlln", features)
    for number in range(config["vl_self_attention_cfg"]["num_layers"]):
        block(name := f"vl_self_attention.transformer_blocks.{number}", features, features)
        linear(f"{name}.norm1", features)
        linear(f"{name}.norm3", features)
    for number in range(config["diffusion_model_cfg"]["num_layers"]):
        block(
            name := f"model.transformer_blocks.{number}", width, width if number % 2 else features
        )
        linear(f"{name}.norm1.linear", 2 * width, width)
    linear("model.timestep_encoder.timestep_embedder.linear_1", width, 256)
    linear("model.timestep_encoder.timestep_embedder.linear_2", width, width)
    linear("model.proj_out_1", 2 * width, width)
    linear("model.proj_out_2", hidden, width)
    shapes["position_embedding.weight"] = (config["max_seq_len"], width)
    for name, (inputs, outputs) in {
        "state_encoder.layer1": (config["max_state_dim"], hidden),
        "state_encoder.layer2": (hidden, width),
        "action_encoder.W1": (config["max_action_dim"], width),
        "action_encoder.W2": (2 * width, width),
        "action_encoder.W3": (width, width),
        "action_decoder.layer1": (hidden, hidden),
        "action_decoder.layer2": (hidden, config["max_action_dim"]),
    }.items():
        shapes |= {f"{name}.W": (32, inputs, outputs), f"{name}.b": (32, outputs)}
    return {f"action_head.{name}": shape for name, shape in shapes.items()}


def robot(state=None, action=None, rules=None, frames=(0,), chunk=4):
    """Its modalities and its statistics. `state` and `action` give each group's width."""
    state, action = state or {"arm": 6, "gripper": 2}, action or {"arm": 6, "gripper": 1}
    modalities = {
        "video": {"modality_keys": list(policies.CAMERAS), "delta_indices": list(frames)},
        "state": {"modality_keys": list(state), "delta_indices": [0]},
        "action": {"modality_keys": list(action), "delta_indices": list(range(chunk))},
    }
    modalities["action"]["action_configs"] = rules or [ABSOLUTE] * len(action)
    by_step = torch.arange(1, chunk + 1)[:, None]
    statistics = {
        kind: {
            group: {name: (times * v).tolist() for name, v in policies.statistics(width).items()}
            for group, width in groups.items()
        }
        for kind, groups, times in (
            ("state", state, 1),
            ("action", action, 1),
            ("relative_action", action, by_step),
        )
    }
    return modalities, statistics


def describe(path, robots, **processing):
    """Replace what a native checkpoint says of its robots."""
    stated = PICTURES | {"use_percentiles": True, "use_relative_action": True} | processing
    stated["modality_configs"] = {tag: modalities for tag, (modalities, _) in robots.items()}
    statistics = {tag: own for tag, (_, own) in robots.items()}
    files = {"processor_config.json": {"processor_kwargs": stated}, "statistics.json": statistics}
    policies.write(path, files)
    return path


def native(path, depth=2, head_size=16, **changes):
    """Its backbone's files are in `path / "backbone"`, which its configuration names."""
    from transformers import Qwen3VLConfig, Qwen3VLModel

    text = policies.qwen_files(path / "backbone", policies.QWEN_TOKENS, 16)
    text |= {"head_dim": head_size, "num_hidden_layers": depth}
    text["rope_parameters"]["mrope_section"] = [24, 20, 20]
    vision = {"depth": depth, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 64, "num_position_embeddings": 16, "initializer_range": 0.1}
    vision["deepstack_visual_indexes"] = list(range(depth - 1))
    vlm = Qwen3VLModel(Qwen3VLConfig(text_config=text, vision_config=vision)).state_dict()
    backbone = {"text_config": text | {"num_hidden_layers": 28}, "vision_config": vision}
    heads = {"num_attention_heads": 4, "positional_embeddings": None}
    config = {
        **{"model_type": "Gr00tN1d7", "model_name": str(path / "backbone"), "select_layer": depth},
        **{"backbone_embedding_dim": 64, "input_embedding_dim": 32, "hidden_size": 16},
        **{"max_state_dim": 20, "max_action_dim": 20, "action_horizon": 6, "max_seq_len": 8},
        "num_inference_timesteps": 2,
        "vl_self_attention_cfg": heads | {"attention_head_dim": 16, "num_layers": 1},
        "diffusion_model_cfg": heads | {"attention_head_dim": 8, "num_layers": depth},
    }
    files = {"config.json": config | changes, "embodiment_id.json": {"libero_sim": 2}}
    policies.write(path, files | {"backbone/config.json": backbone | {"model_type": "qwen3_vl"}})
    tensors = {f"backbone.model.model.{name}": value for name, value in vlm.items()}
    for name, shape in head_shapes(config).items():
        values = torch.randn(shape) / (shape[1] ** 0.5 if len(shape) > 1 else 10)
        tensors[name] = values + (len(shape) == 1 and name.endswith("weight"))
    save(tensors, path / "model.safetensors")
    return describe(path, {"libero_sim": robot()})


def for_lerobot(path, cameras=policies.CAMERAS, **config):
    """The same network without groups, and with its base model in `path / "base"`."""
    base = native(path / "base")
    tensors = {f"_groot_model.{k}": v for k, v in load_file(base / "model.safetensors").items()}
    save(tensors, path / "model.safetensors")
    (base / "model.safetensors").unlink()
    encoding = PICTURES | {"model_name": str(base / "backbone")}
    steps = [
        ("rename_observations_processor", {"rename_map": {}}, None),
        (PACK, {"embodiment_tag": "libero_sim"}, "pre.safetensors"),
        ("groot_n1_7_vlm_encode_v1", encoding, None),
        (
            "groot_action_unpack_unnormalize_v2",
            {"clip_normalized_action": True},
            "post.safetensors",
        ),
    ]
    steps = [dict(zip(("registry_name", "config", "state_file"), s, strict=True)) for s in steps]
    own = {"type": "groot", "base_model_path": str(base), "chunk_size": 6, "n_action_steps": 4}
    files = {"policy_preprocessor.json": steps[:3], "policy_postprocessor.json": steps[3:]}
    policies.write(path, {name: {"steps": some} for name, some in files.items()})
    (path / "config.json").write_text(json.dumps(own | config))
    policies.set_cameras(path, *cameras)
    policies.write_statistics(path, policies.statistics(8), policies.statistics(7))
    return path
