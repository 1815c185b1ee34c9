"""Adapters that peft itself saved, and pi0.5's two token tables, against LeRobot's actions."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from tests.conformance.reference import MODELS, assert_close, writable_copy
from tests.support.acting import actions_of
from tests.support.observations import noise_for, observe
from tests.support.running import edit_json
from tests.support.targets import show_difference, write

pytestmark = pytest.mark.skipif(
    "LEROBOT_PYTHON" not in os.environ, reason="LEROBOT_PYTHON is not set"
)
WEIGHTS = "model.safetensors"
PALIGEMMA = "model.paligemma_with_expert.paligemma."
TABLE, HEAD = f"{PALIGEMMA}model.language_model.embed_tokens.weight", f"{PALIGEMMA}lm_head.weight"
LAYERS = r".*\.([qkvo]_proj|up_proj|fc1|patch_embedding|embed_tokens|lm_head|time_mlp_in)"
VARIED = {"r": 4, "lora_alpha": 6, "target_modules": LAYERS, "use_rslora": True, "bias": "all"}
VARIED |= {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*v_proj": 3}}
VARIED |= {"modules_to_save": ["action_out_proj"]}
ADAPTERS = {
    "smolvla_lora": ("smolvla", {"r": 4, "lora_alpha": 8}),
    "smolvla_varied": ("smolvla", VARIED | {"fan_in_fan_out": True}),
    "smolvla_dora": ("smolvla", VARIED | {"use_dora": True}),
    "smolvla_lora_bias": ("smolvla", {"target_modules": ["fc1", "state_proj"], "lora_bias": True}),
    "pi05_lora": ("pi05", {"r": 4, "lora_alpha": 8}),
    "pi05_varied": ("pi05_as_released", VARIED),
}


def with_tensors(source, folder, change):
    tensors = load_file(source / WEIGHTS)
    save_file(change(tensors), writable_copy(source, folder) / WEIGHTS, {"format": "pt"})
    return folder


def as_released(tensors):
    """lerobot/pi05_base has openpi's names, and only one of the two tables."""
    return {name.removeprefix("model."): v for name, v in tensors.items() if name != TABLE}


def with_a_trained_table(tensors):
    noise = torch.randn(tensors[HEAD].shape, generator=torch.Generator().manual_seed(0))
    return tensors | {TABLE: (tensors[HEAD] + noise * tensors[HEAD].std()).to(tensors[HEAD].dtype)}


def job_for(folder, policy):
    seen, file = observe(policy), f"{folder}.npz"
    given = {**seen.images, "observation.state": np.float32(seen.state)}
    np.savez(file, task=seen.task, noise=noise_for(policy), **given)
    return {"folder": str(folder), "observation": file}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The folder of all the checkpoints. Beside each lie LeRobot's actions."""
    root = tmp_path_factory.mktemp("peft")
    pi05 = writable_copy(MODELS / "pi05/checkpoint", root / "pi05")
    smolvla = writable_copy(MODELS / "smolvla/checkpoint", root / "smolvla")
    backbone = str(MODELS / "smolvla/backbone")
    edit_json(smolvla / "config.json", vlm_model_name=backbone, load_vlm_weights=False)
    with_tensors(pi05, root / "pi05_as_released", as_released)
    tables = with_tensors(pi05, root / "two_tables", with_a_trained_table)
    write("checkpoint", tables, root)

    jobs = [job_for(root / name, calib.load_policy(pi05)) for name in ("two_tables", "checkpoint")]
    for name, (base, lora) in ADAPTERS.items():
        shutil.copytree(root / base, root / name, ignore=shutil.ignore_patterns(WEIGHTS))
        job = job_for(root / name, calib.load_policy(root / base))
        jobs.append(job | {"base": str(root / base), "lora": lora})
    (root / "jobs.json").write_text(json.dumps(jobs))
    script = Path(__file__).with_name("in_lerobot_with_peft.py")
    subprocess.run([os.environ["LEROBOT_PYTHON"], script, root / "jobs.json"], check=True)
    return root


@pytest.mark.parametrize(
    ("name", "base"), [("two_tables", "pi05"), *((n, base) for n, (base, _) in ADAPTERS.items())]
)
def test_the_actions_are_lerobots(name, base, runs):
    found, expected = actions_of(runs / name), np.load(runs / f"{name}.npy")
    show_difference(f"{name} against LeRobot", found, expected)
    show_difference("Its base", actions_of(runs / base), expected)
    assert_close(found, expected, 1e-3)
    assert np.abs(actions_of(runs / base) - expected).max() > 1e-2


def test_lerobot_reads_the_rounded_table_that_was_trained(runs):
    found, expected = np.load(runs / "checkpoint.npy"), actions_of(runs / "policy")
    show_difference("LeRobot against the compact policy", found, expected)
    assert_close(found, expected, 1e-3)


def test_a_whole_state_dict_of_peft_is_merged_too(runs, tmp_path):
    folder = shutil.copytree(runs / "smolvla_dora", tmp_path / "whole")
    (folder / "adapter_model.safetensors").unlink()
    shutil.copyfile(runs / "smolvla_dora.safetensors", folder / WEIGHTS)
    assert_close(actions_of(folder), np.load(runs / "smolvla_dora.npy"), 1e-3)
