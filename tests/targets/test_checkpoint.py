"""target=checkpoint: upstream's loader must get exactly the compact policy's values."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import calib
from calib.policy.weights import read_tensor
from tests.support import checkpoints, policies
from tests.support.observations import noise_for, observe
from tests.support.targets import write

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def weights_in(folder):
    return {k: v for file in folder.glob("model*.safetensors") for k, v in load_file(file).items()}


def test_every_family_keeps_its_layout_and_acts_as_the_compact_policy(family, tiny, tmp_path):
    written = write("checkpoint", tiny(family), tmp_path)
    assert files_in(written.folder) == files_in(tiny(family)) | {"quantization.json"}
    assert not any(p.is_symlink() or p.stat().st_nlink > 1 for p in written.folder.glob("*.*"))
    before, after, packed = weights_in(tiny(family)), weights_in(written.folder), written.packed
    assert after.keys() == before.keys() and len(packed.keys() & after.keys()) > 20
    for name, values in after.items():
        expected = read_tensor(packed[name]) if name in packed else before[name]
        assert values.dtype == expected.dtype and torch.equal(values, expected), name
    about = json.loads((written.folder / "quantization.json").read_text())
    assert about["types"] == {name: stored.kind for name, stored in packed.items()}

    compact, expanded = written.policy(), calib.load_policy(written.folder, dtype="float32")
    seen = [observe(compact)], [noise_for(compact)]
    np.testing.assert_allclose(expanded.act_on(*seen), compact.act_on(*seen), atol=1e-4)
    assert "{folder}" in written.lines[0]


def test_transformers_loads_the_very_values(tiny, tmp_path):
    from transformers import Idefics3ForConditionalGeneration

    written = write("checkpoint", tiny("smolvlm"), tmp_path)
    model, found = Idefics3ForConditionalGeneration.from_pretrained(
        written.folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values())
    for name, stored in written.packed.items():
        values = model.get_parameter(name)
        assert torch.equal(values, read_tensor(stored))
        assert not torch.equal(values, values.bfloat16().float())


def test_ofts_modules_and_index_are_as_its_loader_reads_them(tiny, tmp_path):
    written = write("checkpoint", tiny("openvla_oft"), tmp_path)
    file = "action_head--1_checkpoint.pt"
    before, after = (torch.load(folder / file) for folder in (tiny("openvla_oft"), written.folder))
    assert list(after) == list(before)
    rounded = read_tensor(written.packed["action_head.model.fc1.weight"])
    assert torch.equal(after["module.model.fc1.weight"], rounded)
    assert torch.equal(after["module.model.fc1.bias"], before["module.model.fc1.bias"])

    index, old = (
        json.loads((f / INDEX).read_text()) for f in (written.folder, tiny("openvla_oft"))
    )
    assert index["weight_map"] == old["weight_map"]
    sizes = (values.nbytes for values in weights_in(written.folder).values())
    assert index["metadata"]["total_size"] == sum(sizes)
    for shard in set(index["weight_map"].values()):
        assert safe_open(written.folder / shard, "pt").metadata() == {"format": "pt"}


def test_lerobot_gets_one_file_with_plain_names_whatever_was_saved(tmp_path):
    path = policies.smolvla(tmp_path / "sharded")
    plain = load_file(path / WEIGHTS)
    marked = {name.replace("model.", "model._orig_mod.", 1): v for name, v in plain.items()}
    marked |= {"steps": torch.tensor(3), "flags": torch.ones(3, dtype=torch.bool)}
    places = {name: f"model-{n % 2}.safetensors" for n, name in enumerate(marked)}
    for file in set(places.values()):
        save_file({name: marked[name] for name in places if places[name] == file}, path / file)
    (path / WEIGHTS).unlink()
    policies.write(path, {INDEX: {"weight_map": places}})

    folder = write("checkpoint", path, tmp_path).folder
    assert [file.name for file in folder.glob("model*")] == [WEIGHTS]
    after = load_file(folder / WEIGHTS)
    assert after.keys() == plain.keys() | {"steps", "flags"}
    assert after["steps"] == 3 and after["flags"].tolist() == [True] * 3


@pytest.mark.parametrize("build", [policies.pi05, policies.eo1])
def test_both_names_of_a_tied_table_get_the_rounded_values(build, tmp_path):
    path = build(tmp_path / "tied")
    index = write("checkpoint", path, tmp_path / "first").original.tensors
    tensors, both = load_file(path / WEIGHTS), (index.embed_tokens, index.lm_head)
    save_file(tensors | {name: tensors[index.table].clone() for name in both}, path / WEIGHTS)

    written = write("checkpoint", path, tmp_path / "second")
    after, rounded = weights_in(written.folder), read_tensor(written.packed[index.embed_tokens])
    assert all(torch.equal(after[name], rounded) for name in both)


def test_other_copies_of_the_weights_are_left_behind(tmp_path):
    path = checkpoints.openvla(tmp_path / "oft")
    stale = ["pytorch_model.bin", "optimizer.pt", "lora_adapter/adapter_model.safetensors"]
    (path / "lora_adapter").mkdir()
    for name in (*stale, "modeling_prismatic.py"):
        save_file({}, path / name)
    found = files_in(write("checkpoint", path, tmp_path).folder)
    assert "modeling_prismatic.py" in found and not found & set(stale)
