"""Run by LeRobot's interpreter: JOBS.json. Each job gives LeRobot's actions for a tiny checkpoint.

A job with `lora` first lets peft make an adapter for its `base`, and saves that as a run does.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from lerobot.configs.policies import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.pi05 import modeling_pi05 as pi05
from lerobot.policies.smolvla import smolvlm_with_expert
from peft import PeftConfig, PeftModel
from safetensors.torch import save_file

MLP = {"gemma_2b": 128, "gemma_300m": 64, "tower": 96}


def shrink_to_the_fixtures():
    """LeRobot fixes pi0.5's sizes in its code, and wants a whole processor of SmolVLA's base."""
    widths = {"gemma_2b": 96, "gemma_300m": 32}
    pi05.get_gemma_config = lambda name: pi05.GemmaConfig(widths[name], 2, MLP[name], 8, 1, 16)
    paligemma, expert = pi05.PaliGemmaForConditionalGenerationWithPiGemma, pi05.PiGemmaForCausalLM

    def small_paligemma(config):
        config.text_config.vocab_size = 512
        config.vision_config.update({"hidden_size": 64, "num_hidden_layers": 2})
        config.vision_config.update({"intermediate_size": MLP["tower"], "projection_dim": 96})
        return paligemma(config)

    def small_expert(config):
        config.vocab_size = 512
        return expert(config)

    pi05.PaliGemmaForConditionalGenerationWithPiGemma = small_paligemma
    pi05.PiGemmaForCausalLM = small_expert
    ids = SimpleNamespace(fake_image_token_id=0, global_image_token_id=0)
    processor = SimpleNamespace(from_pretrained=lambda *_, **__: SimpleNamespace(tokenizer=ids))
    smolvlm_with_expert.AutoProcessor = processor


def load(weights, folder):
    config = PreTrainedConfig.from_pretrained(folder)
    config.pretrained_path = weights
    return get_policy_class(config.type).from_pretrained(weights, config=config).float()


def fine_tune(base, folder, lora):
    torch.manual_seed(0)
    model = load(base, base).wrap_with_peft(peft_cli_overrides=lora)
    for parameter in filter(lambda one: one.requires_grad, model.parameters()):
        parameter.data += torch.randn_like(parameter) / 20
    model.save_pretrained(folder)
    model.config.save_pretrained(folder)
    whole = {name: values.clone() for name, values in model.state_dict().items()}
    save_file(whole, f"{folder}.safetensors")


def act(folder, observation):
    """It loads an adapter as `make_policy` does."""
    if Path(folder, "adapter_config.json").exists():
        base = PeftConfig.from_pretrained(folder).base_model_name_or_path
        policy = PeftModel.from_pretrained(load(base, folder), folder).eval()
    else:
        policy = load(folder, folder)
    before, after = make_pre_post_processors(policy.config, folder)
    given = np.load(observation)
    frame = {key: torch.tensor(given[key]) for key in given if key.startswith("observ")}
    frame |= {key: value.permute(2, 0, 1) / 255 for key, value in frame.items() if value.ndim == 3}
    inputs, noise = before(frame | {"task": str(given["task"])}), torch.tensor(given["noise"])
    return after(policy.predict_action_chunk(inputs, noise=noise[None]))[0].numpy()


shrink_to_the_fixtures()
for job in json.loads(Path(sys.argv[1]).read_text()):
    if "lora" in job:
        fine_tune(job["base"], job["folder"], job["lora"])
    np.save(f"{job['folder']}.npy", act(job["folder"], job["observation"]))
