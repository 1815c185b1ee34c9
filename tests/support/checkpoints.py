"""Tiny checkpoints with random weights, in the real layouts."""

import json
import re

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from tests.support.datasets import TASKS


def tokenizer(path, special, template=None):
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    made.train_from_iterator([*TASKS, "In: What action should the robot take to? Out:"], trainer)
    if template:
        ids = [(token, made.token_to_id(token)) for token in special]
        made.post_processor = processors.TemplateProcessing(template, special_tokens=ids)
    made.save(str(path / "tokenizer.json"))
    return made


def linear(name, outputs, inputs):
    weight = torch.randn(outputs, inputs) / inputs**0.5
    return {f"{name}.weight": weight, f"{name}.bias": torch.randn(outputs) / 20}


def norm(name, width):
    return {f"{name}.weight": 1 + torch.randn(width) / 10, f"{name}.bias": torch.randn(width) / 20}


def _tower(prefix, is_dino, depth=3, width=32):
    tensors = {"pos_embed": torch.randn(1, 256, width)} | linear("patch_embed.proj", width, 588)
    tensors["patch_embed.proj.weight"] = tensors["patch_embed.proj.weight"].view(width, 3, 14, 14)
    if is_dino:
        tensors |= {"cls_token": torch.randn(1, 1, width), "reg_token": torch.randn(1, 4, width)}
    for block in (f"blocks.{number}" for number in range(depth)):
        tensors |= norm(f"{block}.norm1", width) | norm(f"{block}.norm2", width)
        for name, times in (("attn.qkv", 3), ("attn.proj", 1), ("mlp.fc1", 1), ("mlp.fc2", 1)):
            tensors |= linear(f"{block}.{name}", times * width, width)
        tensors |= {f"{block}.ls{n}.scale_factor": torch.rand(width) for n in (1, 2) if is_dino}
    return {f"vision_backbone.{prefix}.{name}": value for name, value in tensors.items()}


def save(tensors, path):
    save_file({name: value.bfloat16().contiguous() for name, value in tensors.items()}, path)


def openvla(path, width=32, seed=0, oft=True, depth=3):
    """Shard 1 has all that embedding needs, as in openvla-7b."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    path.mkdir(parents=True)
    text = {"hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 32064}
    llama = LlamaForCausalLM(LlamaConfig(**text, initializer_range=width**-0.5)).state_dict()
    rest = {f"language_model.{name}": value for name, value in llama.items()}
    table = "language_model.model.embed_tokens.weight"
    first = (
        _tower("featurizer", True, depth)
        | _tower("fused_featurizer", False, depth)
        | {table: rest.pop(table)}
    )
    for number, (outputs, inputs) in enumerate([(48, 64), (width, 48), (width, width)], start=1):
        first |= linear(f"projector.fc{number}", outputs, inputs)
    shards = {"model-00001-of-00002.safetensors": first, "model-00002-of-00002.safetensors": rest}
    for name, tensors in shards.items():
        save(tensors, path / name)
    scale = [
        {"mean": [0.48, 0.45, 0.4], "std": [0.23, 0.22, 0.22]},
        {"mean": [0.5] * 3, "std": [0.5] * 3},
    ]
    files = {
        "config.json": {"model_type": "openvla", "text_config": text},
        "preprocessor_config.json": {"tvf_normalize_params": scale},
        "model.safetensors.index.json": {
            "weight_map": {t: n for n, s in shards.items() for t in s}
        },
    }
    if oft:
        ends = {"min": -2.0, "q01": -1.5, "q99": 1.5, "max": 2.0}
        sizes = {"action": 7, "proprio": 8}
        statistics = {key: {k: [v] * size for k, v in ends.items()} for key, size in sizes.items()}
        statistics["action"]["mask"] = [True] * 6 + [False]
        files["dataset_statistics.json"] = {"libero_spatial_no_noops": statistics}
        proprio = linear("module.fc1", width, 8) | linear("module.fc2", width, width)
        head = norm("layer_norm1", 7 * width) | linear("fc1", width, 7 * width)
        head |= norm("layer_norm2", width) | linear("fc2", 7, width)
        for block in ("mlp_resnet_blocks.0.ffn", "mlp_resnet_blocks.1.ffn"):
            head |= norm(f"{block}.0", width) | linear(f"{block}.1", width, width)
        torch.save(proprio, path / "proprio_projector--1_checkpoint.pt")
        torch.save(
            {f"module.model.{k}": v for k, v in head.items()}, path / "action_head--1_checkpoint.pt"
        )
    for name, content in files.items():
        (path / name).write_text(json.dumps(content))
    tokenizer(path, ["<unk>", "<s>", "</s>"], "<s> $A")
    return path


def plain_openvla(path):
    """With no OFT modules, and with statistics. It answers only in action tokens."""
    openvla(path)
    for module in path.glob("*.pt"):
        module.unlink()
    shard = path / "model-00002-of-00002.safetensors"
    tensors = load_file(shard)
    tensors["language_model.lm_head.weight"][:31744] = 0
    save({name: value.clone() for name, value in tensors.items()}, shard)
    return path


def smolvlm(path):
    from transformers import Idefics3Config, Idefics3ForConditionalGeneration

    torch.manual_seed(0)
    path.mkdir(parents=True)
    tokenizer(path, ["<|im_start|>", "<image>", "<fake_token_around_image>", "<global-img>"])
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "initializer_range": 0.1}
    config = Idefics3Config(
        vision_config=sizes | {"image_size": 64, "patch_size": 8},
        text_config=sizes | {"model_type": "llama", "vocab_size": 416, "num_key_value_heads": 2},
        scale_factor=2,
        image_token_id=1,
        pad_token_id=0,
    )
    save(Idefics3ForConditionalGeneration(config).state_dict(), path / "model.safetensors")
    config.to_json_file(path / "config.json", use_diff=False)
    images = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 64}, "resample": 1}
    images |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    (path / "preprocessor_config.json").write_text(json.dumps(images))
    (path / "chat_template.jinja").write_text(
        "<|im_start|>User:{% for part in messages[0].content %}{{ part.text or '<image>' }}"
        "{% endfor %}\nAssistant:"
    )
    return path


def clip(path):
    """Returns the model, which is saved under `transformers/` and `open_clip/` in those layouts."""
    from transformers import CLIPTextConfig, CLIPTextModelWithProjection

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 400}
    config = CLIPTextConfig(
        **sizes, num_attention_heads=4, projection_dim=24, bos_token_id=0, eos_token_id=1
    )
    model = CLIPTextModelWithProjection(config).eval()
    model.save_pretrained(path / "transformers")
    own = {name.removeprefix("text_model."): value for name, value in model.state_dict().items()}
    tensors = {
        "token_embedding.weight": own["embeddings.token_embedding.weight"],
        "positional_embedding": own["embeddings.position_embedding.weight"],
        "text_projection": own["text_projection.weight"].T.contiguous(),
    }
    modules = {"ln_1": "layer_norm1", "ln_2": "layer_norm2", "attn.out_proj": "self_attn.out_proj"}
    modules |= {"mlp.c_fc": "mlp.fc1", "mlp.c_proj": "mlp.fc2"}
    for kind in ("weight", "bias"):
        tensors[f"ln_final.{kind}"] = own[f"final_layer_norm.{kind}"]
        for layer in range(2):
            theirs, ours = f"transformer.resblocks.{layer}", f"encoder.layers.{layer}"
            tensors |= {
                f"{theirs}.{a}.{kind}": own[f"{ours}.{b}.{kind}"] for a, b in modules.items()
            }
            parts = [own[f"{ours}.self_attn.{name}_proj.{kind}"] for name in "qkv"]
            tensors[f"{theirs}.attn.in_proj_{kind}"] = torch.cat(parts)
    (path / "open_clip").mkdir()
    save_file(tensors, path / "open_clip/open_clip_model.safetensors")
    text = {"context_length": 77, "vocab_size": 400, "width": 32, "heads": 4, "layers": 2}
    settings = {"model_cfg": {"quick_gelu": True, "text_cfg": text}}
    (path / "open_clip/open_clip_config.json").write_text(json.dumps(settings))
    for layout in ("transformers", "open_clip"):
        tokenizer(path / layout, ["<start>", "<end>"], "<start> $A <end>")
    return model


def add_film(path, rank=32):
    """Towers of their own, as OFT saves them: wrapped, with LoRA beside each matrix."""
    saved, width = {}, 32
    for name, value in (_tower("featurizer", True) | _tower("fused_featurizer", False)).items():
        name = re.sub(r"(blocks\.\d+)", r"\1.block", name)
        layer, _, kind = name.rpartition(".")
        has_lora = re.search("attn|mlp|patch_embed", layer)
        saved[f"{layer}.base_layer.{kind}" if has_lora else name] = value
        if has_lora and kind == "weight":
            up = torch.randn(len(value), rank, *[1] * (value.ndim - 2))
            saved[f"{layer}.lora_A.default.weight"] = (
                torch.randn(rank, *value.shape[1:]) * value.std()
            )
            saved[f"{layer}.lora_B.default.weight"] = up / rank
        if name.endswith(".block.norm1.weight"):
            for made in ("scale", "shift"):
                saved |= linear(name.replace("block.norm1.weight", made), width, width)
    torch.save(
        {k: v.bfloat16() for k, v in saved.items()}, path / "vision_backbone--1_checkpoint.pt"
    )
    return path


def add_diffusion(path):
    file = path / "action_head--1_checkpoint.pt"
    head = torch.load(file)
    torch.save({k.replace("model", "noise_predictor.mlp_resnet"): v for k, v in head.items()}, file)
    projector = linear("module.fc1", 32, 1) | linear("module.fc2", 32, 32)
    torch.save(projector, path / "noisy_action_projector--1_checkpoint.pt")
    return path
