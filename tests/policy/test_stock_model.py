"""`calib.load_language_model` against calib's own forward pass."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.policy.stock_model import stock_language_model
from tests.support.targets import compacted, model_at


def test_it_gives_calibs_hidden_states_and_can_be_saved(family, tiny, set_of):
    samples = set_of(tiny(family), "sampler.episodes=2", "sampler.frames_per_episode=1")
    model = calib.load_language_model(tiny(family))
    expected = [one.hidden for one in model_at(tiny(family)).language_model().predict(samples)]
    with torch.no_grad():
        alone = [model.base_model(**batch).last_hidden_state[0] for batch in samples.dataloader()]
        (batch,) = samples.dataloader(batch_size=2)
        padded = model.base_model(**batch).last_hidden_state
        model(**batch)
    torch.testing.assert_close(alone, expected, atol=1e-4, rtol=0)
    together = [row[: len(own)] for row, own in zip(padded, expected, strict=True)]
    torch.testing.assert_close(together, expected, atol=1e-4, rtol=0)

    model.save_pretrained("saved")
    auto = (
        transformers.AutoModel if model.base_model is model else transformers.AutoModelForCausalLM
    )
    again = auto.from_pretrained("saved", trust_remote_code=family == "groot")
    torch.testing.assert_close(again.state_dict(), model.state_dict(), atol=0, rtol=0)
    with torch.no_grad():
        assert torch.equal(again.base_model(**batch).last_hidden_state, padded)


def test_groots_saved_model_never_opens_as_one_with_a_final_norm(tiny):
    model = calib.load_language_model(tiny("groot"))
    saved = Path("saved")
    model.save_pretrained(saved)
    for folder in (saved, Path(model.name_or_path)):  # llm-compressor saves the second's.
        config = json.loads((folder / "config.json").read_text())
        assert config["model_type"] not in CONFIG_MAPPING_NAMES
        assert config["auto_map"] == model.config.auto_map
    for reference in config["auto_map"].values():
        module, name = reference.split(".")
        assert f"class {name}(" in (saved / f"{module}.py").read_text()


def test_what_transformers_cannot_express_is_refused_with_the_reason(tiny, tmp_path):
    model = model_at(tiny("smolvla"))
    build = model.build

    def with_another_mlp(use):
        network = build(use)
        network.language.layers[1].mlp.act_fn = torch.nn.Tanh()
        return network

    compacted(model, tmp_path / "compact", {"model.action_out_proj.weight": "Q8_0"})
    with pytest.raises(CalibError, match="quantized already"):
        calib.load_language_model(tmp_path / "compact")
    model.build = with_another_mlp
    with pytest.raises(
        CalibError, match=r"cannot express.*LlamaForCausalLM in layers.1.mlp.act_fn"
    ):
        stock_language_model(model, Runtime())
