"""LeRobot's own classes on the cases. In its environment, this writes their expected actions:

python -m tests.upstream.in_lerobot
"""

import json
import tempfile
from pathlib import Path

import pytest
import torch
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies import get_policy_class, make_policy_config, make_pre_post_processors
from lerobot.policies.smolvla import smolvlm_with_expert
from safetensors.torch import load_file

from tests.robot.originals import shrink
from tests.support import policies
from tests.support.running import edit_json
from tests.upstream.cases import CASES, TASK, write_expected

_PALIGEMMA = "model.paligemma_with_expert.paligemma"
_QWENS_IDS = {
    f"{name}_token_id": policies.QWEN_TOKENS.index(f"<|{token}|>")
    for name, token in {
        "image": "image_pad",
        "video": "video_pad",
        "vision_start": "vision_start",
        "vision_end": "vision_end",
    }.items()
}


def _name_the_tokenizer(folder, pad):
    about = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": pad}
    policies.write(folder, {"tokenizer_config.json": about})


def _as_it_is_built(name):
    """The builders have the released names, which transformers has since changed."""
    name = name.replace("vlm_backbone.model.", "vlm_backbone.model.language_model.")
    name = name.replace("vlm_backbone.visual.", "vlm_backbone.model.visual.")
    return name.replace("vision_tower.vision_model.", "vision_tower.")


def _load(folder, **settings):
    edit_json(folder / "config.json", device="cpu", **settings)
    config = PreTrainedConfig.from_pretrained(folder)
    config.pretrained_path, config.dtype = folder, torch.float32
    policy = get_policy_class(config.type)(config).float()
    weights = {_as_it_is_built(k): v for k, v in load_file(folder / "model.safetensors").items()}
    if (table := weights.get(f"{_PALIGEMMA}.lm_head.weight")) is not None:
        weights[f"{_PALIGEMMA}.model.language_model.embed_tokens.weight"] = table
    missing, unexpected = policy.load_state_dict(weights, strict=False)
    assert not unexpected and all("lm_head" in name for name in missing), (missing, unexpected)
    stated = {"observation.state": policies.statistics(8), "action": policies.statistics(7)}
    return policy, *make_pre_post_processors(config, dataset_stats=stated)


def _smolvla(folder):
    _name_the_tokenizer(folder / "backbone", "<global-img>")
    edit_json(folder / "backbone/config.json", model_type="smolvlm")
    return _load(folder, n_action_steps=4)


def _pi0(folder):
    _name_the_tokenizer(folder, "<pad>")
    return _load(folder, n_action_steps=4, text_tokenizer_name=str(folder))


def _eo1(folder):
    _name_the_tokenizer(folder / "backbone", "<|vision_pad|>")
    edit_json(folder / "backbone/config.json", model_type="qwen2_5_vl")
    backbone = json.loads((folder / "config.json").read_text())["vlm_config"] | _QWENS_IDS
    return _load(folder, n_action_steps=4, vlm_config=backbone)


def _groot(folder):
    _name_the_tokenizer(folder / "backbone", "<|vision_pad|>")
    edit_json(folder / "backbone/config.json", **_QWENS_IDS)
    head = json.loads((folder / "config.json").read_text())["diffusion_model_cfg"]
    head |= {"output_dim": 16, "interleave_self_attention": True, "norm_type": "ada_norm"}
    edit_json(folder / "config.json", diffusion_model_cfg=head, load_bf16=False)
    image = PolicyFeature(FeatureType.VISUAL, (3, 96, 128))
    config = make_policy_config(
        "groot",
        input_features={f"observation.images.{camera}": image for camera in policies.CAMERAS}
        | {"observation.state": PolicyFeature(FeatureType.STATE, (8,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (7,))},
        **{"base_model_path": str(folder), "embodiment_tag": "new_embodiment", "device": "cpu"},
        **{"chunk_size": 4, "n_action_steps": 4, "use_bf16": False, "dtype": torch.float32},
        **{"max_state_dim": 20, "max_action_dim": 20},
    )
    before, after = make_pre_post_processors(config, folder)
    (encoder,) = (step for step in before.steps if hasattr(step, "model_name"))
    encoder.model_name = str(folder / "backbone")
    return get_policy_class("groot")(config), before, after


LOADERS = {
    "smolvla": _smolvla,
    "pi0": _pi0,
    "pi05": _pi0,
    "groot": _groot,
    "eo1_for_lerobot": _eo1,
}


@torch.no_grad()
def lerobots_actions(name, folder):
    case = CASES[name]
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        patch.setattr(smolvlm_with_expert, "get_intermediate_size", lambda width: 128)
        policy, before, after = LOADERS[name](case.checkpoint(folder))
    frame = {"observation.state": torch.tensor(case.state), "task": TASK} | {
        f"observation.images.{camera}": torch.tensor(image).permute(2, 0, 1) / 255
        for camera, image in case.images.items()
    }
    noise = torch.tensor(case.noise)[None]
    return after(policy.eval().predict_action_chunk(before(frame), noise=noise))[0].numpy()


if __name__ == "__main__":
    for name in LOADERS:
        with tempfile.TemporaryDirectory() as root:
            write_expected(name, lerobots_actions(name, Path(root, name)))
