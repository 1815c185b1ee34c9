"""What a release promises to plugins: the paths that they import, and the contracts they fulfil."""

import importlib
import importlib.util
import json
import sys
from importlib.metadata import EntryPoint

import pytest
import torch

import calib
from calib import registry
from calib.cli.main import main
from calib.released import MOVED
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


def test_a_released_model_is_quantized(samples, collect_smolvlm, libero, llama_cpp, tmp_path):
    calibration = collect_smolvlm(libero, "model.plugin=patches", "sampler.part=calibration")
    sets = [f"set={calibration.path}", f"holdout={samples.path}", f"llama_cpp={llama_cpp}"]
    errors = {}
    for method in ("plain", "compensated"):
        main(["quantize", *sets, f"method={method}", "name=q", f"output_dir={method}"])
        errors[method] = json.loads((tmp_path / method / "q_quality.json").read_text())["kl"]
    assert 0 < errors["compensated"] < errors["plain"]
    assert calib.load(samples.path).metadata["hidden_dim"] == 64


@pytest.mark.parametrize(
    "path", ["calib.executors.local", "calib.executors.ray", "calib.plugins.models.common.needs"]
)
def test_a_released_module_imports_from_its_package(path, monkeypatch):
    package, _, name = path.rpartition(".")
    monkeypatch.delitem(sys.modules, path, raising=False)
    monkeypatch.delattr(importlib.import_module(package), name, raising=False)
    found = {}
    exec(f"from {package} import {name}", found)
    assert found[name] is importlib.import_module(MOVED[path])


def test_every_moved_path_leads_somewhere():
    assert [old for old, new in MOVED.items() if importlib.util.find_spec(new) is None] == []


def test_a_released_decoder_runs_its_layers_through_its_own_method(tiny_smolvlm):
    from tests.released.model_plugin import Patches, PatchesDecoder

    class Idle(PatchesDecoder):
        def run_layer(self, layer, index, hidden, sample, cache=None):
            super().run_layer(layer, index, hidden, sample, cache)
            return hidden

    model = Patches(Patches.options_class()(checkpoint=str(tiny_smolvlm))).language_model()
    model.__class__, rows = Idle, torch.rand(12, 64)
    sample = {"inputs_embeds": rows.numpy(), "attention_allowed": torch.ones(12, 12).bool().numpy()}
    norm = (model.tensor("norm.weight"), model.config.rms_norm_eps)
    (found,) = model.predict([sample])
    torch.testing.assert_close(found.hidden, torch.nn.functional.rms_norm(rows, [64], *norm))
