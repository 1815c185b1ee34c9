"""Which of a folder's files and tensors a policy runs with, and what is said of the others."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.base.notices import recording
from calib.base.runtime import Runtime
from calib.files import compact
from calib.files.checkpoint import Checkpoint
from calib.plugins.models.openvla.actions import OpenVLANormalizer
from calib.plugins.models.openvla.processor import OpenVLAProcessor
from calib.policy.recognition import describe_checkpoint
from tests.support.acting import actions_of, assert_acts_as
from tests.support.adapters import WEIGHTS, save_adapter, tensors_of, with_tensors, without_weights
from tests.support.observations import noise_for, observe
from tests.support.running import edit_json
from tests.support.targets import compacted, model_at, write

INDEX = f"{WEIGHTS}.index.json"


@pytest.fixture
def changed(tiny, tmp_path):
    """A family's checkpoint with some tensors added or replaced. None removes one."""

    def build(name, changes, to="changed"):
        tensors = tensors_of(tiny(name)) | changes
        kept = {key: values for key, values in tensors.items() if values is not None}
        return with_tensors(tiny(name), tmp_path / to, kept)

    return build


def first_layer(folder):
    return f"{model_at(folder).tensors.language}.layers.0.self_attn.k_proj"


@pytest.mark.parametrize("name", ["pi0", "pi05"])
def test_a_trained_token_table_outranks_the_output_matrix(name, tiny, changed, tmp_path):
    index, table = model_at(tiny(name)).tensors, torch.randn(416, 64).bfloat16() / 10
    both = changed(name, {index.embed_tokens: table})
    assert_acts_as(both, changed(name, {index.lm_head: table}, "twin"))
    assert np.abs(actions_of(both) - actions_of(tiny(name))).max() > 1e-3

    written = write("checkpoint", both, tmp_path, types={index.embed_tokens: "Q8_0"})
    saved = load_file(written.folder / WEIGHTS)
    np.testing.assert_allclose(saved[index.embed_tokens], table.float(), atol=3e-3)
    # LeRobot lets the one that lies later in the file win.
    places = Checkpoint(str(written.folder)).tensor
    assert places(index.embed_tokens).offset > places(index.lm_head).offset


def test_an_earlier_compact_policy_keeps_the_table_that_it_holds(tiny, tmp_path):
    model = compacted(model_at(tiny("pi05")), tmp_path / "policy", {})
    manifest = model.checkpoint.compact
    manifest.unread[model.tensors.embed_tokens] = (416, 64)
    compact.write_manifest(tmp_path / "policy" / compact.MANIFEST, manifest)
    with recording() as warnings:
        policy = calib.load_policy(tmp_path / "policy")
    assert len(warnings) == 1 and "Quantize it again" in warnings[0]
    found = policy.act_on([observe(policy)], [noise_for(policy)])[0]
    np.testing.assert_array_equal(found, actions_of(tiny("pi05")))


def test_the_single_file_outranks_the_shards_of_an_earlier_save(tiny, copy, changed):
    newer = changed("openvla_oft", {"projector.fc3.bias": torch.ones(32)})
    folder = copy("openvla_oft")
    from_shards = Checkpoint(str(folder)).describe()
    shutil.copy(newer / WEIGHTS, folder)
    assert_acts_as(folder, newer)
    with pytest.raises(CalibError, match=f"they differ in {WEIGHTS}"):
        Checkpoint(str(folder)).require_same(from_shards)

    described = Checkpoint(str(folder)).describe()
    for shard in folder.glob("model-*"):
        shard.unlink()
    (folder / "optimizer.pt").write_text("A trainer's state")
    assert Checkpoint(str(folder)).describe() == described


def test_a_tensor_that_the_index_hides_is_refused(copy):
    shard = copy("openvla_oft") / "model-00001-of-00002.safetensors"
    hidden = {"projector.fc1.SCB": torch.ones(48)}
    save_file({name: v.clone() for name, v in load_file(shard).items()} | hidden, shard)
    with pytest.raises(CalibError, match=rf"projector\.fc1\.SCB, which {INDEX} does not list"):
        calib.load_policy(shard.parent)


def test_pickled_weights_are_read_where_there_are_no_others(tiny, tmp_path):
    folder = without_weights(tiny("groot"), tmp_path / "pickled")
    torch.save(tensors_of(tiny("groot")), folder / "ema.pt")
    with pytest.raises(CalibError, match=rf"has no {WEIGHTS}.*reads no model from ema\.pt"):
        calib.load_policy(folder)
    (folder / "ema.pt").rename(folder / "pytorch_model.bin")
    assert_acts_as(folder, tiny("groot"))


def test_integers_are_no_weights_in_any_family(family, tiny, changed):
    name = f"{first_layer(tiny(family))}.weight"
    folder = changed(family, {name: tensors_of(tiny(family))[name].to(torch.int8)})
    with pytest.raises(CalibError, match=f"quantized already: {name} is of type int8"):
        calib.load_policy(folder)


@pytest.mark.parametrize(
    ("dtype", "beside", "evidence"),
    [
        (torch.int8, "SCB", "bitsandbytes"),
        (torch.uint8, "weight.quant_state.bitsandbytes__nf4", "bitsandbytes"),
        (None, "qweight", "GPTQ or AWQ"),
        (None, "weight_packed", "compressed-tensors"),
        (None, "_weight_qdata", "torchao"),
        (torch.bfloat16, "weight_scale_inv", "fp8"),
        (torch.float8_e4m3fn, None, "F8_E4M3"),
    ],
)
def test_each_quantizers_output_is_named(dtype, beside, evidence, tiny, changed):
    layer = first_layer(tiny("pi05"))
    changes = {f"{layer}.weight": dtype and torch.ones(16, 64).to(dtype)}
    folder = changed("pi05", changes | ({f"{layer}.{beside}": torch.ones(16)} if beside else {}))
    with pytest.raises(CalibError, match=f"quantized already: .*{evidence}") as refusal:
        calib.load_policy(folder)
    assert "ownload" not in str(refusal.value)
    assert describe_checkpoint(str(folder))["problems"] == [str(refusal.value)]


def test_a_quantized_checkpoint_gives_no_set(copy, set_of):
    edit_json(copy("smolvlm") / "config.json", quantization_config={"quant_method": "other"})
    with pytest.raises(CalibError, match=r"quantized already: its config\.json has a quantiz"):
        set_of("copy")


def test_a_scale_that_the_network_lacks_is_refused_in_any_family(family, tiny, changed):
    name = f"{first_layer(tiny(family))}.gain"
    folder = changed(family, {name: torch.ones(1)})
    with pytest.raises(CalibError, match=f"holds {name}, for which the model"):
        calib.load_policy(folder)
    assert actions_of(folder, ignore=name).size


def test_layers_beyond_the_configuration_are_refused(copy, set_of):
    config = copy("smolvlm") / "config.json"
    whole = json.loads(config.read_text())
    fewer = {"num_hidden_layers": 1}
    edit_json(config, vision_config=whole["vision_config"] | fewer)
    with pytest.raises(CalibError, match=r"holds model\.vision_model\.encoder\.layers\.1\."):
        set_of("copy")
    edit_json(config, **whole | {"text_config": whole["text_config"] | fewer})
    with pytest.raises(CalibError, match=r"holds model\.text_model\.layers\.1\."):
        model_at("copy").language_model()


def test_a_module_that_upstream_lacks_too_is_only_announced(tiny, changed):
    folder = changed("smolvla", {"ema.model.state_proj.weight": torch.ones(64, 32)})
    with recording() as warnings:
        calib.load_policy(folder)
    assert len(warnings) == 1 and "holds ema.model.state_proj.weight" in warnings[0]
    assert_acts_as(folder, tiny("smolvla"), ignore=["ema"])


@pytest.mark.parametrize("name", ["smolvla", "pi05", "groot", "openvla_oft"])
def test_inspect_counts_what_acting_never_reads_apart(name, tiny):
    read = dict(model_at(tiny(name)).network().named_parameters())
    unread = (values for key, values in tensors_of(tiny(name)).items() if key not in read)
    sizes = describe_checkpoint(str(tiny(name)))["bytes_by_part"]
    assert sizes["unread"] == sum(values.nbytes for values in unread) > 0


def test_oft_without_its_head_runs_only_as_one_trained_on_tokens(copy):
    folder = copy("openvla_oft")
    with pytest.raises(CalibError, match=r"Leave out model\.head=tokens"):
        calib.load_policy(folder, head="tokens")
    (folder / "action_head--1_checkpoint.pt").unlink()
    with pytest.raises(CalibError, match=r"has no action head.*model\.head=tokens"):
        calib.load_policy(folder)
    assert "has no action head" in describe_checkpoint(str(folder))["problems"][0]
    assert actions_of(folder, head="tokens").shape == (8, 7)

    (folder / "proprio_projector--1_checkpoint.pt").unlink()
    save_adapter(folder / "lora_adapter", "base", {})
    with recording() as warnings:
        calib.load_policy(folder)
    assert len(warnings) == 1 and "no action head" in warnings[0]


def test_openvla_needs_only_quantiles_and_scales_every_column_without_a_mask(copy):
    file = copy("openvla_autoregressive") / "dataset_statistics.json"
    file.write_text(json.dumps({"arm": {"action": {"q01": [0] * 7, "q99": [4] * 7}}}))
    np.testing.assert_allclose(
        model_at(file.parent).processor().action.units(7), np.full((2, 7), 2)
    )


def test_the_states_width_is_checked_for_the_processor_in_use(tiny):
    model = model_at(tiny("openvla_oft"))
    sound = model.processor()
    narrow = OpenVLANormalizer.read({"q01": [0] * 5, "q99": [1] * 5}, "proprio", of_joints=False)
    unsound = OpenVLAProcessor(model, sound.action, narrow, 8)
    assert model.policy(Runtime(), sound).processor.state_width == 8
    model.processor()
    with pytest.raises(CalibError, match=r"The state has 5 values.*takes 8"):
        model.policy(Runtime(), unsound)


@pytest.mark.parametrize(
    ("name", "lost"),
    [
        ("openvla_autoregressive", "lm_head"),
        ("openvla_autoregressive", "embed_tokens"),
        ("smolvla", "embed_tokens"),
    ],
)
def test_an_untied_table_and_head_do_not_stand_in_for_each_other(name, lost, tiny, changed):
    tensor = getattr(model_at(tiny(name)).tensors, lost)
    with pytest.raises(CalibError, match=f"lacks the tensor {tensor}"):
        calib.load_policy(changed(name, {tensor: None}))


def test_no_module_of_oft_is_passed_over_without_a_key(copy):
    folder = copy("openvla_oft")
    with pytest.raises(CalibError, match=r"has an OFT action head.*model=openvla_oft"):
        calib.load_policy(folder, layout="autoregressive")
    (folder / "proprio_projector--1_checkpoint.pt").rename(folder / "proprio_projector.pt")
    with pytest.raises(CalibError, match=r"has proprio_projector\.pt.*model\.ignore"):
        calib.load_policy(folder)
    with pytest.raises(CalibError, match=r"no proprio_projector.*model\.proprio=false"):
        calib.load_policy(folder, ignore="proprio_projector.pt")
    policy = calib.load_policy(folder, ignore="proprio_projector.pt", proprio=False)
    with pytest.raises(CalibError, match=r"wrist_image.*model\.num_images=1"):
        policy.act({"image": np.ones((8, 8, 3), np.uint8)}, task="go")


def test_a_lost_preprocessor_is_not_taken_for_an_old_checkpoint(copy):
    (copy("smolvla") / "policy_preprocessor.json").unlink()
    with pytest.raises(CalibError, match=r"and no policy_preprocessor\.json"):
        model_at("copy")


@pytest.mark.parametrize("made_with", ["num_steps", "diffusion_steps"])
def test_a_compact_policy_takes_the_steps_that_it_is_given(made_with, tiny, tmp_path):
    compacted(model_at(tiny("openvla_oft_diffusion"), **{made_with: 5}), tmp_path / "policy", {})
    with recording() as warnings:
        steps = [model_at("policy", **keys).num_steps for keys in ({}, {"num_steps": 2})]
    assert steps == [5, 2] and not warnings
    assert model_at("policy", diffusion_steps=3).num_steps == 3
