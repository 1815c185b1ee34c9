"""The example, with the real llm-compressor in the environment that LLM_COMPRESSOR_PYTHON names."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

import calib
from tests.support import checkpoints
from tests.support.running import ROOT, environment, succeed

PYTHON = os.environ.get("LLM_COMPRESSOR_PYTHON")
# Compares the first attention output during calibration with a plain bidirectional pass.
WATCHER = """
import sys, torch, calib
from llm_compressor import quantize
model, seen = calib.load_language_model("policy"), []
model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
batch = next(iter(calib.load(sys.argv[1]).dataloader()))
with torch.no_grad():
    model(**batch)
    model(inputs_embeds=batch["inputs_embeds"])
quantize(model, sys.argv[1])
bidirectional, causal, calibrating = [x for x in seen if type(x) is torch.Tensor][:3]
assert torch.allclose(calibrating, bidirectional, atol=1e-5)
assert not torch.allclose(calibrating, causal, atol=1e-2)
"""


@pytest.mark.skipif(not PYTHON, reason="set LLM_COMPRESSOR_PYTHON; see CONTRIBUTING.md")
def test_the_example_quantizes_and_the_bidirectional_mask_reaches_the_layers(collect, tmp_path):
    checkpoint = checkpoints.openvla(tmp_path / "policy", width=128)
    samples = collect(f"model.checkpoint={checkpoint}", "sampler.frames_per_episode=1")
    env = environment({"PYTHONPATH": str(ROOT / "examples"), "HF_HUB_OFFLINE": "1"})
    subprocess.run(
        [PYTHON, ROOT / "examples/llm_compressor.py", checkpoint, samples.path, "out"],
        env=env,
        check=True,
    )
    assert "model.layers.1.mlp.down_proj.weight_packed" in load_file("out/model.safetensors")
    config = json.loads(Path("out/config.json").read_text())
    assert config["architectures"] == ["LlamaForCausalLM"] and "quantization_config" in config
    subprocess.run([PYTHON, "-c", WATCHER, calib.load(samples.path).path], env=env, check=True)


def test_reading_a_set_needs_only_what_the_docs_install_beside_it():
    script = f"""
import sys
sys.modules.update(dict.fromkeys(["cachetools", "lazy_loader", "psutil", "hydra", "wandb", "av"]))
import calib
for name in ("bin", "safetensors"):
    assert calib.load({str(ROOT / "tests/released/1.0.0")!r} + "/" + name)[0]["inputs_embeds"].any()
"""
    succeed("-c", script, fresh=True)
