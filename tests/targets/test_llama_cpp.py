"""target=llama_cpp: the language model, with the compact policy's codes."""

import json

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from calib.base.errors import CalibError
from calib.contracts.sample import Inputs
from calib.nn.blocks import TYPES
from calib.nn.engine import TorchEngine
from calib.policy.weights import read_tensor
from tests.support import checkpoints, llama
from tests.support.targets import model_at, read_gguf, target, values_of, write


def as_stored(model, name):
    return read_tensor(model.tensors.stored(name)).float().numpy()


@pytest.mark.parametrize("name", ["smolvlm", "smolvla", "openvla_oft"])
def test_the_file_computes_what_the_compact_policys_language_model_does(name, tiny, tmp_path):
    written = write("llama_cpp", tiny(name), tmp_path)
    index, packed, (_, tensors) = written.original.tensors, written.packed, read_gguf(written.file)
    assert np.array_equal(tensors["token_embd.weight"].data, packed[index.table].blocks())
    down = packed[f"{index.language}.layers.0.mlp.down_proj.weight"]
    assert np.array_equal(tensors["blk.0.ffn_down.weight"].data, down.blocks())
    holder = written.compact if index.lm_head in packed else written.original
    assert np.array_equal(values_of(tensors["output.weight"]), as_stored(holder, index.lm_head))

    def rounded(short):
        stored = packed.get(f"{index.language}.{short}")
        return stored and read_tensor(stored)

    language = written.original.language_model().with_weights(rounded)
    rows = np.random.default_rng(0).standard_normal((5, written.original.width), np.float32)
    sample = {"inputs_embeds": rows, "attention_allowed": np.tri(5, dtype=bool)}
    inputs = TorchEngine(language.network).batched([Inputs(sample)])
    found = llama.llama_from_gguf(written.file, rows, sample["attention_allowed"])
    np.testing.assert_allclose(found, language.network.read(inputs)["hidden"][0], atol=1e-4)


def test_llama_cpp_runs_it(tiny, tmp_path, llama_cpp):
    written = write("llama_cpp", tiny("smolvlm"), tmp_path)
    assert written.lines[0].startswith(f"llama-completion -m {{folder}}/{written.file.name}")
    assert llama.generate(llama_cpp, written.file, "open the drawer").strip()


def test_it_takes_no_padded_matrix_and_expands_a_padded_table(tmp_path):
    path = checkpoints.openvla(tmp_path / "narrow", width=48)
    written = write("llama_cpp", path, tmp_path)
    index, (_, tensors) = written.original.tensors, read_gguf(written.file)
    kinds = [tensors[f"blk.0.ffn_{name}.weight"].tensor_type.name for name in ("up", "down")]
    assert kinds == ["BF16", "Q4_0"]
    table = as_stored(written.compact, index.table)
    assert np.array_equal(values_of(tensors["token_embd.weight"]), table)
    outside = "projector.fc2.weight", (48, 48), TYPES["Q4_0"]
    assert target("llama_cpp").can_run(written.original, *outside)


@pytest.mark.parametrize("name", ["pi05", "eo1", "rynnvalue"])
def test_other_language_models_are_refused(name, tiny):
    with pytest.raises(CalibError, match=r"only plain Llama.*(gemma|qwen)"):
        target("llama_cpp").check(model_at(tiny(name)))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rope_parameters": {"rope_type": "linear", "factor": 2.0}}, "has rope_type linear"),
        ({"hidden_act": "relu"}, "has hidden_act relu"),
        ({"mlp_bias": True}, "has biases"),
    ],
)
def test_a_changed_llama_is_refused_with_the_cause(change, cause, tmp_path):
    file = checkpoints.smolvlm(tmp_path / "original") / "config.json"
    config = json.loads(file.read_text())
    config["text_config"] |= change
    file.write_text(json.dumps(config))
    tensors = load_file(weights := file.with_name("model.safetensors"))
    biased = [name for name in tensors if "mlp_bias" in change and "text_model" in name]
    biases = {n.replace("weight", "bias"): tensors[n][:, 0].clone() for n in biased if ".mlp." in n}
    save_file(tensors | biases, weights)
    with pytest.raises(CalibError, match=cause):
        target("llama_cpp").check(model_at(file.parent))
