"""A compact policy as stored data, and as a policy."""

import json
import shutil

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType, dequantize
from safetensors.numpy import load_file
from safetensors.torch import load_file as load_torch
from safetensors.torch import save_file

import calib
from calib import CalibError
from calib.files.compact import MANIFEST, read_manifest, write_manifest
from calib.nn.expansions import EmbeddingRows, ShiftedLevels
from calib.nn.packed import PackedLinear
from tests.support import policies
from tests.support.observations import noise_for, observe


def plainly(checkpoint, libero, folder, *overrides):
    where = [f"model.checkpoint={checkpoint}", f"dataset.path={libero}", f"output_dir={folder}"]
    quick = ["dataset=libero_spatial", "method=plain", "sampler.frames=2", "holdout_frames=0"]
    return calib.quantize_policy(*where, *quick, *overrides).policy


@pytest.fixture(scope="module")
def compact(tmp_path_factory, libero):
    """Its original and the original's backbone no longer exist. Never change it."""
    root = tmp_path_factory.mktemp("compact")
    folder = plainly(policies.smolvla(root / "original"), libero, root / "out")
    shutil.rmtree(root / "original")
    return folder


def answer(policy):
    seen = observe(policy, task="a wholly new instruction: ünïcödé 123")
    return policy.act(seen.images, seen.state, seen.task, noise_for(policy))


def test_it_acts_as_the_original_would_with_the_weights_that_gguf_decodes(compact, copy):
    checkpoint, manifest = copy("smolvla"), read_manifest(compact / MANIFEST)
    tensors = load_torch(checkpoint / "model.safetensors")
    for name, record in manifest.tensors.items():
        if record.type:
            blocks = load_file(compact / record.file)[name]
            values = dequantize(blocks, GGMLQuantizationType[record.type])[:, : record.shape[1]]
            tensors[name] = torch.tensor(values).contiguous()
    save_file(tensors, checkpoint / "model.safetensors")
    expected = answer(calib.load_policy(checkpoint))
    for options in ({}, {"unpack": True}, {"model": "smolvla"}):
        np.testing.assert_allclose(
            answer(calib.load_policy(compact, **options)), expected, atol=1e-5
        )


def test_it_stays_packed_unless_it_is_asked_not_to(compact):
    packed, unpacked = (calib.load_policy(compact, unpack=unpack) for unpack in (False, True))
    counts = [
        sum(isinstance(m, PackedLinear) for m in p.network.modules()) for p in (packed, unpacked)
    ]
    assert counts[0] > 20 and counts[1] == 0 and packed.nbytes < 0.4 * unpacked.nbytes


def test_only_a_small_policy_in_float32_is_held_wide(tiny, libero, tmp_path, monkeypatch):
    def expansions(**options):
        layers = calib.load_policy(folder, **options).network.modules()
        return {type(layer.expansion) for layer in layers if isinstance(layer, PackedLinear)}

    folder = plainly(tiny("smolvla"), libero, tmp_path, "type=Q5_0")
    assert expansions(dtype="float32") == {EmbeddingRows}
    assert expansions(dtype="bfloat16") == {ShiftedLevels}
    monkeypatch.setattr("calib.policy.weights._MOST_WEIGHTS_WIDENED", 1000)
    assert expansions(dtype="float32") == {ShiftedLevels}


def test_floats_stay_packed_only_where_that_saves_memory(tiny, libero, tmp_path):
    folder = plainly(tiny("smolvla"), libero, tmp_path, "type=BF16")
    for dtype, is_packed in (("float32", True), ("bfloat16", False)):
        layers = calib.load_policy(folder, dtype=dtype).network.modules()
        assert any(isinstance(layer, PackedLinear) for layer in layers) == is_packed


def test_it_holds_only_what_acting_reads(compact):
    manifest = read_manifest(compact / MANIFEST)
    held, vlm = manifest.tensors, "model.vlm_with_expert.vlm."
    last = f"{vlm}model.text_model.layers.1."
    assert {name.removeprefix(last) for name in held if name.startswith(last)} == {
        "input_layernorm.weight",
        "self_attn.k_proj.weight",
        "self_attn.v_proj.weight",
    }
    assert f"{vlm}lm_head.weight" in manifest.unread.keys() - held.keys()
    assert held[f"{vlm}model.text_model.embed_tokens.weight"].type == "Q8_0"
    files = {str(path.relative_to(compact)) for path in compact.rglob("*") if path.is_file()}
    assert files == {*manifest.files, MANIFEST}
    assert {name.rpartition(".")[2] for name in files} == {"json", "safetensors"}


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damage_to_any_file_stops_it_from_loading(compact, damage, tmp_path):
    folder = shutil.copytree(compact, tmp_path / "policy")
    for name in read_manifest(compact / MANIFEST).files:
        data = (folder / name).read_bytes()
        changed = data[:-1] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1])
        (folder / name).unlink() if damage == "remove" else (folder / name).write_bytes(changed)
        with pytest.raises(CalibError, match=name):
            calib.load_policy(folder)
        (folder / name).write_bytes(data)


def test_a_manifest_that_was_edited_or_is_newer_or_points_outside_is_refused(compact, tmp_path):
    path = shutil.copytree(compact, tmp_path / "policy") / MANIFEST
    manifest = read_manifest(path)
    path.write_text(path.read_text().replace("Q4_0", "IQ4_NL"))
    with pytest.raises(CalibError, match="edited or damaged"):
        calib.load_policy(path.parent)
    outside = {"../config.json": manifest.files["config.json"]}
    for change, message in (({"version": 2}, "Upgrade calib"), ({"files": outside}, "bad 'files")):
        write_manifest(path, manifest.model_copy(update=change))
        with pytest.raises(CalibError, match=message):
            calib.load_policy(path.parent)


def test_a_set_can_be_made_from_it(compact, set_of, tiny):
    rough, exact = (set_of(folder)[0]["inputs_embeds"] for folder in (compact, tiny("smolvla")))
    assert 0 < np.linalg.norm(rough - exact) < 0.3 * np.linalg.norm(exact)


def test_it_carries_the_choices_that_it_was_calibrated_with(copy, libero, tmp_path, caplog):
    checkpoint = copy("openvla_oft")
    file = checkpoint / "dataset_statistics.json"
    (own,) = json.loads(file.read_text()).values()
    other = {key: {k: [9 * v for v in values] for k, values in s.items()} for key, s in own.items()}
    other["action"]["mask"] = own["action"]["mask"]
    file.write_text(json.dumps({"libero_goal_no_noops": other, "libero_spatial_no_noops": own}))
    folder = plainly(
        checkpoint, libero, tmp_path / "out", "type=F32", "table=F32", "model.num_images=1"
    )
    chosen = {"unnorm_key": "libero_spatial_no_noops", "num_images": 1}
    expected = answer(calib.load_policy(checkpoint, **chosen))
    shutil.rmtree(checkpoint)
    np.testing.assert_allclose(answer(calib.load_policy(folder)), expected, atol=1e-5)
    assert "was made with" not in caplog.text
    with pytest.raises(CalibError, match=r"num_images=1, and now gets 2\. Use model=auto"):
        calib.load_policy(folder, model="openvla_oft")
    assert len(calib.load_policy(folder, num_images=2).cameras) == 2
    assert "was made with model.num_images=1, and now gets 2" in caplog.text


def test_statistics_among_the_weights_are_kept(copy, libero, tmp_path):
    checkpoint = copy("smolvla")
    tensors = load_torch(checkpoint / "model.safetensors")
    for name, value in load_torch(checkpoint / "pre.safetensors").items():
        key, _, statistic = name.rpartition(".")
        module = "unnormalize_outputs" if key == "action" else "normalize_inputs"
        tensors[f"{module}.buffer_{key.replace('.', '_')}.{statistic}"] = value
    save_file(tensors, checkpoint / "model.safetensors")
    for path in checkpoint.glob("p*"):
        path.unlink()
    modes = {"STATE": "MEAN_STD", "ACTION": "MEAN_STD"}
    config = json.loads((checkpoint / "config.json").read_text())
    policies.write(checkpoint, {"config.json": config | {"normalization_mapping": modes}})
    folder = plainly(checkpoint, libero, tmp_path / "out", "type=F32", "table=F32")
    found, expected = (answer(calib.load_policy(path)) for path in (folder, checkpoint))
    np.testing.assert_allclose(found, expected, atol=1e-5)
