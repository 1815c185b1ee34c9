"""target=vla_cpp: what its files hold, and what it refuses. None of this needs vla.cpp."""

import json

import numpy as np
import pytest
import torch

from calib.base.errors import CalibError
from calib.nn.blocks import TYPES
from calib.policy.weights import read_tensor
from tests.support import checkpoints, groot, policies
from tests.support.running import edit_json
from tests.support.targets import model_at, read_gguf, target, values_of, write
from tests.targets import runnable

VLM = "model.vlm_with_expert.vlm.model"


@pytest.mark.parametrize("name", runnable.BUILDERS)
def test_the_file_holds_the_very_codes_and_no_f16(name, tmp_path):
    written = write("vla_cpp", runnable.BUILDERS[name](tmp_path / "original"), tmp_path)
    (keys, tensors), packed = read_gguf(written.file), written.packed
    assert keys["general.architecture"] == keys[f"{name}.architecture"] == ["STRING", name]
    assert json.loads(keys["calib.provenance"][1]) == {"seed": 7}
    assert (written.folder / "tokenizer.json").is_file()
    table, own = packed.pop(written.original.tensors.table), tensors.pop("token_embd.weight")
    if name == "openvla_oft":
        assert np.array_equal(own.data, table.blocks())
    else:
        assert own.tensor_type.name == "BF16"
        assert np.array_equal(values_of(own), read_tensor(table).bfloat16().float())
    assert {tensor.tensor_type.name for tensor in tensors.values()} == {"Q4_0", "BF16", "F32"}
    quantized = (t.data for t in tensors.values() if t.tensor_type.name == "Q4_0")
    found = sorted(rows[rows.any(axis=1)].tobytes() for rows in quantized)
    assert found == sorted(stored.blocks().tobytes() for stored in packed.values())


@pytest.mark.parametrize(("name", "block"), [("pi05", "vit"), ("openvla_oft", "vis.s")])
def test_a_towers_mlp_is_widened_with_zeros_to_whole_blocks(name, block, tmp_path):
    written = write("vla_cpp", runnable.BUILDERS[name](tmp_path / "original"), tmp_path)
    tensors = read_gguf(written.file)[1]
    first, bias, second = (
        values_of(tensors[f"{block}.blk.1.{part}"])
        for part in ("fc1.weight", "fc1.bias", "fc2.weight")
    )
    assert len(first) == len(bias) == second.shape[1] == 96
    assert first[:72].any(axis=1).all() and not first[72:].any() and not bias[72:].any()


def test_unread_tensors_are_the_originals_and_the_version_follows_the_types(tmp_path):
    path = runnable.smolvla(tmp_path / "original")
    rounded = write("vla_cpp", path, tmp_path / "rounded")
    unread = f"{VLM}.text_model.layers.1.mlp.up_proj.weight"
    assert unread in rounded.compact.checkpoint.compact.unread
    found = values_of(read_gguf(rounded.file)[1]["vlm.blk.1.ffn_up.weight"])
    assert np.array_equal(found, read_tensor(rounded.original.tensors.stored(unread)).float())
    assert "needs vla.cpp 0.4.0" in rounded.lines[1]
    assert "needs vla.cpp 0.3.0" in write("vla_cpp", path, tmp_path / "kept", "BF16").lines[1]


def test_a_smaller_image_gets_the_rows_that_smolvlm_picks(tmp_path):
    path = runnable.smolvla(tmp_path / "original", resize_imgs_with_padding=[16, 16])
    written = write("vla_cpp", path, tmp_path)
    keys, tensors = read_gguf(written.file)
    name = f"{VLM}.vision_model.embeddings.position_embedding.weight"
    table = read_tensor(written.original.tensors.stored(name)).float()
    assert np.array_equal(tensors["vit.pos_embd"].data, table[[0, 2, 8, 10]])
    assert [keys[f"smolvla.{key}"][1] for key in ("image_size", "n_img_tokens")] == [16, 1]


@pytest.mark.parametrize("mode", ["MEAN_STD", "MIN_MAX", "QUANTILES", "IDENTITY"])
def test_every_mode_of_scaling_becomes_the_runtimes_own(mode, tmp_path):
    path = runnable.set_mode(runnable.smolvla(tmp_path / "original"), mode)
    written = write("vla_cpp", path, tmp_path, types={})
    own = {name: tensor.data for name, tensor in read_gguf(written.file)[1].items()}
    state = np.linspace(-1, 1, 8)
    sample = written.original.processor().scaled(state)
    found = (state - own["state_mean"]) / (own["state_std"] + 1e-8)
    np.testing.assert_allclose(found, sample["state"], atol=1e-6)
    np.testing.assert_allclose([own["action_std"], own["action_mean"]], sample["action_units"])


def test_ofts_statistics_are_of_one_robot_and_in_the_order_that_is_searched(tmp_path):
    path = runnable.openvla_oft(tmp_path / "original")
    ends = {"min": -3.0, "q01": -1.0, "q99": 1.0, "max": 3.0}
    sizes = {"proprio": 8, "action": 7}
    joints = {key: {end: [v] * size for end, v in ends.items()} for key, size in sizes.items()}
    edit_json(path / "dataset_statistics.json", aloha=joints)
    with pytest.raises(CalibError, match="Say which robot"):
        target("vla_cpp").check(model_at(path))
    keys = read_gguf(write("vla_cpp", path, tmp_path, unnorm_key="aloha").file)[0]
    ((robot, stated),) = json.loads(keys["openvla_oft.statistics_json"][1]).items()
    assert (robot, list(stated)) == ("aloha", ["action", "proprio"])
    assert stated["action"] == {"q01": [-3] * 7, "q99": [3] * 7, "mask": [True] * 7}
    assert keys["openvla_oft.action.chunk"] == ["UINT32", 25]
    assert keys["openvla_oft.lm.rope_theta"] == ["FLOAT32", 10000]


def test_which_types_a_matrix_may_have(tmp_path):
    model, plugin = model_at(runnable.smolvla(tmp_path / "original")), target("vla_cpp")

    def types(name):
        shape, asked = model.tensors.shape(name), ("Q4_0", "Q4_K", "F16", "BF16")
        return [kind for kind in asked if plugin.can_run(model, name, shape, TYPES[kind])]

    narrow = "model.vlm_with_expert.lm_expert.layers.0.mlp.up_proj.weight"
    assert types(f"{VLM}.connector.modality_projection.proj.weight") == ["Q4_0", "Q4_K", "BF16"]
    assert types(f"{VLM}.vision_model.encoder.layers.0.mlp.fc2.weight") == ["Q4_0", "BF16"]
    assert types(narrow) == ["BF16"]
    assert types(f"{VLM}.vision_model.embeddings.position_embedding.weight") == ["BF16"]
    with pytest.raises(CalibError, match=r"cannot run .*up_proj.weight as Q4_0"):
        write("vla_cpp", tmp_path / "original", tmp_path, types={narrow: "Q4_0"})


def assert_refused(path, reason, **options):
    with pytest.raises(CalibError, match=f"vla.cpp cannot run .*{reason}.*target=checkpoint"):
        target("vla_cpp").check(model_at(path, **options))


@pytest.mark.parametrize(
    ("name", "config", "reason"),
    [
        ("smolvla", {"add_image_special_tokens": True}, "ignores add_image_special_tokens"),
        ("smolvla", {"resize_imgs_with_padding": [32, 16]}, "only squares"),
        ("smolvla", {"resize_imgs_with_padding": [24, 24]}, "multiple of 16"),
        ("smolvla", {"self_attn_every_n_layers": -1}, "layers of both"),
        ("smolvla", {"self_attn_every_n_layers": 1}, "layers of both"),
        ("smolvla", {"attention_mode": "self_attn"}, "attention_mode is always cross_attn"),
        ("pi05", {"use_relative_actions": True}, "relative actions"),
        ("pi05", {"image_resolution": [28, 28]}, r"image size is always \[224, 224\]"),
    ],
)
def test_options_that_the_runtime_ignores_are_refused(name, config, reason, tmp_path):
    assert_refused(runnable.BUILDERS[name](tmp_path / "original", **config), reason)


@pytest.mark.parametrize(
    ("section", "change", "reason"),
    [
        ("text_config", {"rms_norm_eps": 1e-6}, "rms_norm_eps is always 1e-05"),
        ("text_config", {"hidden_act": "gelu"}, "activation is always silu"),
        ("text_config", {"attention_bias": True}, "no place for .*bias"),
        ("vision_config", {"hidden_act": "gelu"}, "tower's activation"),
    ],
)
def test_a_backbone_that_differs_from_the_built_in_is_refused(section, change, reason, tmp_path):
    path = runnable.smolvla(tmp_path / "original")
    runnable.edit_section(path / "backbone/config.json", section, **change)
    assert_refused(path, reason)


def test_a_state_that_never_moves_is_refused_where_its_range_scales_it(tmp_path):
    path = runnable.set_mode(runnable.smolvla(tmp_path / "original"), "MIN_MAX")
    still = policies.statistics(8) | {"min": torch.zeros(8), "max": torch.arange(8.0)}
    policies.write_statistics(path, still, policies.statistics(7))
    assert_refused(path, "range is empty")


def test_groots_file_has_one_embodiment_and_leaves_what_is_fused_unpacked(tmp_path):
    path = runnable.BUILDERS["gr00t_n1_7"](tmp_path / "original")
    rules = [groot.RELATIVE, groot.ABSOLUTE]
    groot.describe(path, {"libero_sim": groot.robot(), "new_embodiment": groot.robot(rules=rules)})
    written = write("vla_cpp", path, tmp_path, embodiment="new_embodiment")
    keys, tensors = read_gguf(written.file)
    assert json.loads(keys["gr00t_n1_7.embodiment_id_mapping"][1])["libero_sim"] == 0
    every = read_tensor(written.original.checkpoint.tensor("action_head.action_encoder.W2.W"))
    assert np.array_equal(values_of(tensors["aex.act_enc.W2.W"]), every[10:11].float())
    kinds = [tensors[f"aex.dit.{n}.attn_{m}.weight"].tensor_type.name for n in "01" for m in "qkvo"]
    assert kinds == ["Q4_0", "BF16", "BF16", "Q4_0", "BF16", "BF16", "BF16", "Q4_0"]
    arm, gripper = json.loads((written.folder / "scaling.json").read_text())["action"]
    assert (arm["relative_to"], np.shape(arm["scale"]), gripper["columns"]) == (
        [0, 6],
        (4, 6),
        [6, 7],
    )

    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    runnable.edit_section(path / "backbone/config.json", "text_config", rope_parameters=rope)
    assert_refused(path, "mrope_section", embodiment="libero_sim")
    edit_json(path / "config.json", use_alternate_vl_dit=False)
    assert_refused(path, "use_alternate_vl_dit", embodiment="libero_sim")


def test_other_openvlas_and_other_families_are_refused(tiny, tmp_path):
    path = runnable.openvla_oft(tmp_path / "original")
    assert_refused(path, "always adds a row for the state", proprio=False)
    next(path.glob("action_head*")).unlink()
    assert_refused(path, "only from an L1 head")
    assert_refused(tiny("openvla_oft"), "pixel mean")
    assert_refused(tiny("openvla_oft_film"), "no OFT with FiLM")
    diffusion = checkpoints.add_diffusion(runnable.openvla_oft(tmp_path / "diffusion"))
    assert_refused(diffusion, "no OFT with diffusion")
    for name in ("openvla_autoregressive", "eo1", "smolvlm"):
        assert_refused(tiny(name), f"it is a {name}")
