"""Tiny fine-tunes with random weights, which LeRobot's own classes build and save."""

import json
from types import SimpleNamespace

import torch
from lerobot.configs import FeatureType, PolicyFeature
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.pi0 import modeling_pi0
from lerobot.policies.pi05 import modeling_pi05
from lerobot.policies.smolvla import smolvlm_with_expert
from transformers import SmolVLMConfig

from tests.support.checkpoints import tokenizer
from tests.support.policies import statistics

MOTORS = [f"{name}.pos" for name in ("pan", "lift", "elbow", "flex", "roll", "gripper")]
RENAMES = {
    "observation.images.wrist": "observation.images.camera1",
    "observation.images.top": "observation.images.camera2",
}
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_WIDTHS = {"gemma_2b": 64, "gemma_300m": 32}


def shrink(patch):
    """LeRobot fixes pi0's sizes in its code, and wants a whole processor of SmolVLA's base."""
    for module in (modeling_pi0, modeling_pi05):

        def sizes(name, kind=module.GemmaConfig):
            return kind(_WIDTHS[name], 2, 128, 8, 1, 16)

        def paligemma(config, build=module.PaliGemmaForConditionalGenerationWithPiGemma):
            config.text_config.vocab_size = 416
            config.vision_config.update(_SIZES | {"projection_dim": 64})
            return build(config)

        def expert(config, build=module.PiGemmaForCausalLM):
            config.vocab_size = 416
            return build(config)

        patch.setattr(module, "get_gemma_config", sizes)
        patch.setattr(module, "PaliGemmaForConditionalGenerationWithPiGemma", paligemma)
        patch.setattr(module, "PiGemmaForCausalLM", expert)
    ids = SimpleNamespace(tokenizer=SimpleNamespace(fake_image_token_id=0, global_image_token_id=0))
    processor = SimpleNamespace(from_pretrained=lambda *_, **__: ids)
    patch.setattr(smolvlm_with_expert, "AutoProcessor", processor)


def _backbone(kind, folder):
    """Write a tokenizer, and give the settings that are the family's own."""
    folder.mkdir()
    tokenizer(folder, ["<pad>", "<bos>"], None if kind == "smolvla" else "<bos> $A")
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(about))
    if kind != "smolvla":
        own = {"use_relative_actions": True, "action_feature_names": MOTORS}
        return own | {"text_tokenizer_name": str(folder), "image_resolution": (28, 28)}
    sizes = _SIZES | {"num_attention_heads": 4}
    SmolVLMConfig(
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        text_config=sizes | {"model_type": "llama", "vocab_size": 416, "num_key_value_heads": 2},
        scale_factor=2,
        pad_token_id=0,
    ).save_pretrained(folder)
    own = {"num_vlm_layers": 2, "resize_imgs_with_padding": (32, 32)}
    return own | {"vlm_model_name": str(folder), "load_vlm_weights": False}


def fine_tune(kind, root):
    """Its cameras were renamed, and for pi0 and pi0.5 all but the gripper moves relatively."""
    image = PolicyFeature(FeatureType.VISUAL, (3, 48, 64))
    config = make_policy_config(
        kind,
        input_features=dict.fromkeys(RENAMES.values(), image)
        | {"observation.state": PolicyFeature(FeatureType.STATE, (6,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (6,))},
        chunk_size=12,
        n_action_steps=5,
        device="cpu",
        **_backbone(kind, root / "backbone"),
    )
    torch.manual_seed(0)
    policy = get_policy_class(kind)(config).float().eval()
    for parameter in policy.parameters():  # As they start, the weights would hide the inputs.
        parameter.data += torch.randn_like(parameter) / 15
    stated = dict.fromkeys(("observation.state", "action"), statistics(6))
    before, after = make_pre_post_processors(config, dataset_stats=stated)
    before.steps[0].rename_map = RENAMES
    for part in (policy, before, after):
        part.save_pretrained(root / "original")
    return policy, before, after
