"""What a release promises to plugins: the paths that they import, and the contracts they fulfil."""

import importlib
import json
from importlib.metadata import EntryPoint

import pytest
import torch

import calib
from calib import registry
from calib.cli.main import main
from tests.support.running import ROOT

IMPORTS = json.loads((ROOT / "tests/released/imports.json").read_text())


@pytest.mark.parametrize("path", IMPORTS)
def test_released_import_paths_remain(path):
    assert set(IMPORTS[path].split()) <= set(dir(importlib.import_module(path)))


@pytest.fixture
def samples(monkeypatch, collect_smolvlm, libero):
    entry = EntryPoint("patches", "tests.released.model_plugin:Patches", "calib.models")
    entries = [*registry._entries(), entry]
    monkeypatch.setattr(registry, "_entries", lambda: entries)
    return collect_smolvlm(libero, "model.plugin=patches", "sampler.frames_per_episode=1")


def test_a_released_decoder_computes_what_transformers_does(samples, tiny_smolvlm):
    from transformers import Idefics3ForConditionalGeneration

    assert "These rows are raw pixels." in samples.provenance["warnings"]
    model = registry.build("model", {"plugin": "patches", "checkpoint": str(tiny_smolvlm)})
    stock = Idefics3ForConditionalGeneration.from_pretrained(tiny_smolvlm, dtype=torch.float32)
    for sample, found in zip(samples, model.language_model().predict(samples), strict=True):
        rows = torch.tensor(sample["inputs_embeds"])[None]
        hidden = stock.model.text_model(inputs_embeds=rows).last_hidden_state[0]
        torch.testing.assert_close(found.hidden, hidden, rtol=0, atol=1e-5)
        torch.testing.assert_close(found.logits, stock.lm_head(hidden[-1:]), rtol=0, atol=1e-5)


def test_a_released_model_is_quantized(samples, llama_cpp, tmp_path):
    sets = [f"set={samples.path}", f"holdout={samples.path}", f"llama_cpp={llama_cpp}"]
    errors = {}
    for method in ("plain", "compensated"):
        main(["quantize", *sets, f"method={method}", "name=q", f"output_dir={method}"])
        errors[method] = json.loads((tmp_path / method / "q_quality.json").read_text())["kl"]
    assert 0 < errors["compensated"] < errors["plain"]
    assert calib.load(samples.path).metadata["hidden_dim"] == 64
