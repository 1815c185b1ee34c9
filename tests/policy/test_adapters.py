"""An adapter must act as the checkpoint that it amounts to, in every family and command."""

import json
import shutil

import numpy as np
import pytest
import torch

import calib
from calib import CalibError
from calib.base.notices import recording
from calib.files.checkpoint import Checkpoint
from calib.files.descriptions import recorded_adapter_base
from tests.support import adapters, groot
from tests.support.acting import actions_of, assert_acts_as
from tests.support.adapters import ADAPTER, ALPHA, RANK, tensors_of, with_tensors, without_weights
from tests.support.hub import commit_of
from tests.support.running import edit_json
from tests.support.targets import model_at, read_gguf, values_of, write
from tests.targets import runnable

ELSEWHERE = "/another/machine/base"


@pytest.mark.parametrize(
    "name", ["smolvla", "pi0", "pi05", "groot", "eo1", "eo1_for_lerobot", "openvla_oft", "smolvlm"]
)
def test_an_adapter_acts_as_its_merged_twin(name, tiny, tmp_path):
    run, twin = adapters.fine_tune(tiny(name), tmp_path)
    found, expected, before = map(actions_of, (run, twin, tiny(name)))
    np.testing.assert_allclose(found, expected, atol=2e-5)
    assert np.abs(before - expected).max() > 1e-3


def test_an_adapter_of_lerobots_groot(tmp_path):
    assert_acts_as(*adapters.fine_tune(groot.for_lerobot(tmp_path / "groot"), tmp_path))


def test_a_set_has_the_merged_rows(tiny, set_of, tmp_path):
    folders = (*adapters.fine_tune(tiny("smolvla"), tmp_path), tiny("smolvla"))
    found, expected, before = (set_of(folder)[0]["inputs_embeds"] for folder in folders)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    assert np.abs(before - expected).max() > 0.1


def test_a_compact_policy_and_its_checkpoint_need_neither_adapter_nor_base(copy, libero, tmp_path):
    run, twin = adapters.fine_tune(base := copy("smolvla"), tmp_path, base_model_name_or_path=None)
    edit_json(run / "config.json", use_peft=True)
    keys = [f"dataset.path={libero}", "dataset.convention=libero", "sampler.frames=2"]
    keys += ["holdout_frames=0", "method=plain", "type=Q8_0", "target=checkpoint", "output_dir=out"]
    calib.quantize_policy(f"model.checkpoint={run}", f"model.adapter_base={base}", *keys)
    expected, before = actions_of(twin), actions_of(base)
    shutil.rmtree(base)
    shutil.rmtree(run)
    for folder in ("out/policy", "out/checkpoint"):
        error = np.linalg.norm(actions_of(folder) - expected)
        assert error < 0.1 * np.linalg.norm(before - expected)
    assert not list(tmp_path.glob("out/*/adapter*"))
    assert not json.loads((tmp_path / "out/checkpoint/config.json").read_text())["use_peft"]


@pytest.mark.parametrize("target", ["vla_cpp", "llama_cpp"])
def test_a_target_holds_the_merged_weights(target, tmp_path):
    run, twin = adapters.fine_tune(runnable.smolvla(tmp_path / "base"), tmp_path)
    files = (write(target, one, tmp_path / f"of_{one.name}").file for one in (run, twin))
    found, expected = (read_gguf(file)[1] for file in files)
    assert found.keys() == expected.keys()
    for name, tensor in found.items():
        np.testing.assert_allclose(values_of(tensor), values_of(expected[name]), atol=1e-6)


def test_the_fingerprint_covers_the_adapter_its_settings_and_its_base(copy, tmp_path):
    run, twin = adapters.fine_tune(base := copy("pi0"), tmp_path)
    changes = {
        "adapter_config.json": lambda: edit_json(run / "adapter_config.json", lora_alpha=1),
        ADAPTER: lambda: adapters.save_adapter(run, base, {}, lora_alpha=1),
        "model.safetensors": lambda: shutil.copy(twin / "model.safetensors", base),
    }
    for name, change in changes.items():
        before = Checkpoint(str(run)).describe()
        change()
        assert Checkpoint(str(run)).describe()["fingerprint"] != before["fingerprint"]
        with pytest.raises(CalibError, match=f"they differ in {name}"):
            Checkpoint(str(run)).require_same(before)


def test_a_base_that_is_not_here_or_of_another_family_is_asked_for(tiny, tmp_path):
    run, twin = adapters.fine_tune(tiny("pi0"), tmp_path, base_model_name_or_path=ELSEWHERE)
    with pytest.raises(CalibError, match=rf"an adapter for {ELSEWHERE}.*model\.adapter_base="):
        calib.load_policy(run)
    with pytest.raises(CalibError, match="That is a 'pi05', and not a 'pi0'"):
        calib.load_policy(run, adapter_base=str(tiny("pi05")))
    assert_acts_as(run, twin, adapter_base=str(tiny("pi0")))


@pytest.mark.parametrize("name", ["openvla_oft", "openvla_oft_film"])
def test_ofts_adapter_is_applied_only_where_it_is_not_merged(name, tiny, tmp_path):
    base = tiny(name)
    factors, merged = adapters.trained(tensors_of(base))
    if name.endswith("film"):  # FiLM wraps the towers after peft did, which renames their LoRA.
        inner = "vision_backbone.vision_backbone."
        factors = {key.replace("vision_backbone.", inner): v for key, v in factors.items()}
    twin = with_tensors(base, tmp_path / "twin", merged)
    both, alone = shutil.copytree(twin, tmp_path / "both"), without_weights(base, tmp_path / "run")
    (alone / "config.json").unlink()
    for folder in (both, alone):
        adapters.save_adapter(folder / "lora_adapter", ELSEWHERE, factors)
    assert_acts_as(both, twin)
    assert_acts_as(alone, twin, adapter_base=str(base))
    written = write("checkpoint", alone, tmp_path, types={}, adapter_base=str(base))
    assert_acts_as(written.folder, twin)


@pytest.mark.parametrize(
    "settings",
    [
        {"base_model_name_or_path": "lab/base", "revision": "v1"},
        {"base_model_name_or_path": f"/home/ann/hub/models--lab--base/snapshots/{commit_of('v1')}"},
    ],
)
def test_a_base_on_the_hub_is_read_at_the_revision_that_was_trained_on(
    settings, tiny, hub_here, tmp_path
):
    run, twin = adapters.fine_tune(tiny("pi0"), tmp_path, **settings)
    hub_here.repositories |= {"lab/run": run, "lab/base@v1": tiny("pi0"), "lab/base": twin}
    described = Checkpoint("lab/run").describe()
    assert not [name for _, name in hub_here.downloads if name.endswith(".safetensors")]
    assert recorded_adapter_base(described) == f"lab/base@{commit_of('v1')}"
    assert_acts_as("lab/run", twin)


@pytest.mark.parametrize("use_peft", [True, False])
def test_lerobots_flag_chooses_between_an_adapter_and_whole_weights(use_peft, tiny, tmp_path):
    run, twin = adapters.fine_tune(tiny("smolvla"), tmp_path)
    shutil.copy((twin if use_peft else tiny("smolvla")) / "model.safetensors", run)
    edit_json(run / "config.json", use_peft=use_peft)
    assert_acts_as(run, twin if use_peft else tiny("smolvla"))


def test_without_a_flag_the_user_says_whether_the_adapter_is_merged(tiny, tmp_path):
    run, twin = adapters.fine_tune(tiny("groot"), tmp_path)
    shutil.copy(tiny("groot") / "model.safetensors", run)
    with pytest.raises(CalibError, match=f"both whole weights and an adapter, {ADAPTER}"):
        calib.load_policy(run)
    assert_acts_as(run, twin, adapter_base=str(run))
    assert_acts_as(run, tiny("groot"), ignore=[ADAPTER])


@pytest.mark.parametrize(("name", "folder"), [("smolvla", "adapter"), ("groot", "lora_adapter")])
def test_an_adapter_in_a_subfolder_is_not_passed_over(name, folder, tiny, tmp_path):
    factors, merged = adapters.trained(tensors_of(base := tiny(name)))
    run, twin = (
        shutil.copytree(base, tmp_path / "run"),
        with_tensors(base, tmp_path / "twin", merged),
    )
    for place in (folder, "checkpoint-500"):
        adapters.save_adapter(run / place, base, factors)
    with pytest.raises(CalibError, match=f"both whole weights and an adapter, {folder}/{ADAPTER}"):
        calib.load_policy(run)
    assert_acts_as(run, twin, adapter_base=str(run))
    assert_acts_as(run, base, ignore=[folder])


def test_an_adapter_that_lost_a_file_or_its_name_is_not_passed_over(tiny, tmp_path):
    run, _ = adapters.fine_tune(base := tiny("smolvla"), tmp_path)
    shutil.copy(base / "model.safetensors", run)
    edit_json(run / "config.json", use_peft=True)
    renamed = (run / ADAPTER).rename(run / "tuned.safetensors")
    with pytest.raises(CalibError, match=f"a PEFT adapter without its {ADAPTER}"):
        calib.load_policy(run)
    (run / "adapter_config.json").unlink()
    with pytest.raises(CalibError, match=r"an adapter, tuned\.safetensors"):
        calib.load_policy(run)
    assert_acts_as(run, base, ignore=[renamed.name])
    renamed.rename(run / ADAPTER)
    with recording() as warnings:
        calib.load_policy(run)
    assert f"{ADAPTER} without its adapter_config.json" in warnings[0]


def test_lora_among_the_weights_is_merged_once_its_alpha_is_known(tiny, tmp_path):
    factors, merged = adapters.trained(tensors := tensors_of(tiny("groot")))
    twin = with_tensors(tiny("groot"), tmp_path / "twin", merged)
    run = with_tensors(tiny("groot"), tmp_path / "run", adapters.as_peft_model(tensors, factors))
    with pytest.raises(CalibError, match=r"LoRA that is not merged.*model\.lora_alpha"):
        calib.load_policy(run)
    assert_acts_as(run, twin, lora_alpha=ALPHA)
    (adapters.save_adapter(run, ELSEWHERE, {}) / ADAPTER).unlink()
    assert_acts_as(run, twin)


def test_a_module_that_peft_retrained_whole_replaces_its_original(tiny, tmp_path):
    factors, merged = adapters.trained(tensors := tensors_of(tiny("smolvla")))
    whole, layer = adapters.as_peft_model(tensors, factors), "model.action_out_proj"
    for kind in ("weight", "bias"):
        original = whole.pop(f"{adapters.PEFT}{layer}.{kind}")
        whole[f"{adapters.PEFT}{layer}.original_module.{kind}"] = original
        whole[f"{adapters.PEFT}{layer}.modules_to_save.default.{kind}"] = -original
        merged[f"{layer}.{kind}"] = -original
    run = with_tensors(tiny("smolvla"), tmp_path / "run", whole)
    assert_acts_as(run, with_tensors(tiny("smolvla"), tmp_path / "twin", merged), lora_alpha=ALPHA)


def test_an_adapter_finds_its_matrices_under_openpis_names(tiny, tmp_path):
    run, twin = adapters.fine_tune(tiny("pi05"), tmp_path)
    renamed = {
        name.removeprefix("model.").replace("vision_model.", ""): values
        for name, values in tensors_of(tiny("pi05")).items()
    }
    base = with_tensors(tiny("pi05"), tmp_path / "base", renamed)
    assert_acts_as(run, twin, adapter_base=str(base))


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({"use_rslora": True}, ALPHA / RANK**0.5),
        ({"alpha_pattern": {"out": 1, "action_out": 3, r"action_.*_proj": 2}}, 2 / RANK),
        ({"r": 16, "rank_pattern": {"action_out_proj": RANK}}, ALPHA / RANK),
        ({"use_dora": True}, ALPHA / RANK),
    ],
)
def test_pefts_settings(settings, scale, tiny, tmp_path):
    tensors, layer = tensors_of(tiny("pi0")), "model.action_out_proj"
    factors, _ = adapters.trained(tensors, "action_out_proj")
    product = factors[f"{layer}.lora_B.weight"] @ factors[f"{layer}.lora_A.weight"]
    expected = tensors[f"{layer}.weight"] + scale * product
    if "use_dora" in settings:
        lengths = factors[f"{layer}.lora_magnitude_vector"] = 1 + torch.rand(len(expected))
        expected = lengths[:, None] * torch.nn.functional.normalize(expected)
    factors[f"{layer}.base_layer.bias"] = factors["model.state_proj.bias"] = torch.ones(32)
    factors = {name: values.clone() for name, values in factors.items()}
    run = Checkpoint(str(adapters.save_adapter(tmp_path, tiny("pi0"), factors, **settings)))
    np.testing.assert_allclose(run.tensor(f"{layer}.weight").read(), expected, atol=1e-6)
    for replaced in (layer, "model.state_proj"):
        assert run.tensor(f"{replaced}.bias").read().tolist() == [1] * 32


def test_the_bias_of_b_is_scaled_as_its_matrix_is(tiny, tmp_path):
    tensors, layer = tensors_of(tiny("pi0")), "model.action_out_proj"
    factors, _ = adapters.trained(tensors, "action_out_proj")
    added = factors[f"{layer}.lora_B.bias"] = torch.randn(32)
    run = Checkpoint(str(adapters.save_adapter(tmp_path, tiny("pi0"), factors, lora_bias=True)))
    expected = tensors[f"{layer}.bias"].float() + ALPHA / RANK * added
    np.testing.assert_allclose(run.tensor(f"{layer}.bias").read(), expected, atol=1e-6)


def test_of_a_tied_pair_an_adapter_changes_only_the_one_that_it_names(tiny, tmp_path):
    index, tensors = model_at(tiny("pi0")).tensors, tensors_of(tiny("pi0"))
    factors, _ = adapters.trained(tensors, "lm_head")
    down, up = torch.randn(RANK, 416), torch.randn(64, RANK)
    table = index.embed_tokens.removesuffix("weight")
    factors |= {f"{table}lora_embedding_A": down, f"{table}lora_embedding_B": up}
    run = adapters.save_adapter(
        without_weights(tiny("pi0"), tmp_path / "run"), tiny("pi0"), factors
    )
    adapted = model_at(run).tensors
    expected = tensors[index.lm_head] + ALPHA / RANK * (up @ down).T
    np.testing.assert_allclose(adapted.stored(adapted.table).read(), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "extra", "message"),
    [
        ({"peft_type": "IA3"}, None, "peft_type=IA3"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights=pissa"),
        ({"layer_replication": [[0, 2]]}, None, "layer_replication"),
        ({"rank_pattern": {"(": 2}}, None, "bad 'rank_pattern"),
        ({"r": 16}, None, "has rank 4, and adapter_config.json says 16"),
        ({}, "model.action_out_proj.lora_A.weight", "action_out_proj in .* is incomplete"),
        ({}, "model.other_head.lora_A.weight", r"holds model\.other_head\.lora_A"),
        ({}, "model.action_out_proj.lora_E", r"holds model\.action_out_proj\.lora_E"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(settings, extra, message, tiny, tmp_path):
    factors, _ = adapters.trained(tensors_of(tiny("smolvla")))
    factors |= {extra: torch.ones(RANK, 48)} if extra else {}
    run = without_weights(tiny("smolvla"), tmp_path / "run")
    with pytest.raises(CalibError, match=message):
        calib.load_policy(adapters.save_adapter(run, tiny("smolvla"), factors, **settings))
