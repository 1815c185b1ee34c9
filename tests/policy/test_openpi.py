"""openpi's own PyTorch checkpoints, as its conversion script and its trainer leave them."""

import json
import os
import shutil
from itertools import product

import numpy as np
import pytest
from PIL import Image

import calib
from calib import CalibError
from calib.policy.recognition import describe_checkpoint, open_model
from tests.support import policies
from tests.support.running import edit_json

A, B = np.random.default_rng(0).integers(0, 256, (2, 28, 28, 3), np.uint8)
IMAGES = {"image": A, "wrist_image": B}
STATE = np.linspace(-1, 1, 8)
NOISE = np.random.default_rng(0).standard_normal((10, 32))
OWN = {"cameras": list(IMAGES), "delta_actions": [], "discrete_state_input": True}
TRAINED = {
    "name": "pi05_libero",
    "model": {"action_horizon": 10, "pi05": True, "discrete_state_input": False},
    "data": {"extra_delta_transform": False},
}


@pytest.fixture
def converted(copy):
    return lambda name="pi05", **options: policies.as_openpi(copy(name, "openpi"), **options)


def act(checkpoint, **options):
    return calib.load_policy(checkpoint, **options).act(IMAGES, STATE, "open the drawer", NOISE)


def processor(checkpoint, **options):
    return open_model({"plugin": "auto", "checkpoint": str(checkpoint), **options}).processor()


def prompt(processor, task, state=STATE):
    ids = processor.rows(task, state, [])["input_ids"][1:]
    return [int(token) for token in ids]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", ["pi0", "pi05"])
def test_it_acts_as_lerobots_where_their_transforms_agree(name, padded, converted, copy, caplog):
    twin = copy(name)
    edit_json(twin / "config.json", chunk_size=10, num_inference_steps=10)
    np.testing.assert_allclose(
        act(converted(name, padded=padded), openpi=OWN), act(twin), atol=1e-4
    )
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


def test_the_refusal_names_the_layout_and_what_is_needed(converted):
    checkpoint = converted()
    needed = r"openpi's layout.*model\.openpi_config=pi05_libero.*cameras:.*discrete_state_input:"
    for options in ({}, {"model": "pi05"}):
        with pytest.raises(CalibError, match=needed):
            calib.load_policy(checkpoint, **options)
    about = describe_checkpoint(str(checkpoint))
    assert (about["family"], about["variant"], len(about["problems"])) == ("pi05", "openpi", 1)
    edit_json(checkpoint / "config.json", type="pi05")
    with pytest.raises(CalibError, match=r"'model\.openpi={delta_actions:\[6,-1\]}'"):
        calib.load_policy(checkpoint, openpi=OWN | {"delta_actions": None})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"openpi_config": "pi05_libro"}, "Did you mean 'pi05_libero'"),
        ({"openpi_config": "pi0_droid"}, "which the config pi0_droid is not"),
        ({"openpi_config": "pi05_droid"}, "records action_horizon=10, where the config"),
        ({"openpi_config": "pi05_droid", "openpi": {"action_horizon": 10}}, "7 action values"),
        ({"openpi": OWN | {"adapt_to_pi": True}}, "needs ALOHA's 14"),
        ({"openpi": OWN | {"asset_id": "droid"}}, "has statistics for me/my_arm"),
        ({"openpi": OWN | {"cameras": ["a", "a"]}}, "a camera twice"),
        ({"openpi": {"horizon": 3}}, "Did you mean 'model.openpi.action_horizon'"),
        ({"openpi": OWN, "prompt_style": "current"}, "Leave out model.prompt_style"),
        ({"model": "pi0"}, "Use model=pi05"),
    ],
)
def test_keys_that_contradict_the_files_are_refused(options, message, converted):
    with pytest.raises(CalibError, match=message):
        calib.load_policy(converted(), **options)


def test_lerobots_checkpoint_takes_no_such_keys(tiny):
    with pytest.raises(CalibError, match=r"is LeRobot's.*Leave out model\.openpi_config"):
        calib.load_policy(tiny("pi05"), openpi_config="pi05_libero")


def test_the_config_chooses_among_statistics_and_lost_ones_are_named(converted):
    checkpoint = converted(asset="physical-intelligence/libero")
    policies.write(checkpoint, {"assets/droid/norm_stats.json": {"norm_stats": {}}})
    assert processor(checkpoint, openpi_config="pi05_libero").action_width == 7
    with pytest.raises(CalibError, match="asset_id:NAME"):
        processor(checkpoint, openpi=OWN)
    shutil.rmtree(checkpoint / "assets")
    with pytest.raises(CalibError, match="Copy the folder assets"):
        processor(checkpoint, openpi_config="pi05_libero")


def test_a_converted_lora_fine_tune_is_warned_of(converted, caplog):
    edit_json((checkpoint := converted()) / "config.json", paligemma_variant="gemma_2b_lora")
    processor(checkpoint, openpi=OWN)
    assert "drops the adapters" in caplog.text


def test_the_trainers_record_settles_its_own_config(converted, copy, tmp_path):
    policies.as_openpi(copy("pi05", "run/1000"), trained_as=TRAINED)
    np.testing.assert_array_equal(
        act(tmp_path / "run"), act(converted(), openpi_config="pi05_libero")
    )
    changed = {"model": {"action_horizon": 20}, "data": {"extra_delta_transform": True}}
    found = processor(policies.as_openpi(copy("pi05", "run/2000"), trained_as=TRAINED | changed))
    assert (found.chunk, found.robot.relative) == (20, [True] * 6 + [False])
    with pytest.raises(CalibError, match="several models: 1000, 2000"):
        processor(tmp_path / "run")


def test_a_config_of_ones_own_needs_only_what_is_not_recorded(converted):
    checkpoint = converted(trained_as=TRAINED | {"name": "my_arm"})
    with pytest.raises(CalibError, match=r"{cameras:\[base,left_wrist\],delta_actions:\[6,-1\]}"):
        processor(checkpoint)
    assert processor(checkpoint, openpi={"cameras": ["top"], "delta_actions": []}).chunk == 10
    (checkpoint / "metadata.pt").write_bytes(b"cut")
    assert processor(checkpoint, openpi_config="pi05_libero").chunk == 10


def test_nothing_that_the_trainers_pickle_names_is_called(converted, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    assert processor(converted(trained_as=TRAINED | {"freeze_filter": MakesFolder()})).chunk == 10
    assert not (tmp_path / "made").exists()


def test_the_prompt_is_cleaned_and_has_the_state_only_if_the_config_says_so(converted):
    checkpoint = converted(padded=True)
    plain, spelling = (
        processor(checkpoint, openpi=OWN | {"discrete_state_input": x}) for x in (0, 1)
    )
    encode = plain.model.vocabulary.encode
    assert prompt(plain, " open_the\ndrawer ") == [*encode("open the drawer"), *encode("\n")]
    stated = json.loads((checkpoint / "assets/me/my_arm/norm_stats.json").read_text())
    low, high = (np.array(stated["norm_stats"]["state"][name][:8]) for name in ("q01", "q99"))
    state = np.array([low[0] - 1, low[1], *(low + 0.3 * (high - low))[2:7], high[7]])
    expected = "Task: go, State: -1 0 76 76 76 76 76 255;\nAction: "
    assert prompt(spelling, "go", state) == list(encode(expected))


def test_a_column_that_never_moved_is_scaled_by_the_epsilon(converted):
    checkpoint = converted("pi0", state=1, action=1)
    still = {"mean": [1.0], "std": [0.0], "q01": None, "q99": None}
    stated = {"norm_stats": {"state": still, "actions": still}}
    policies.write(checkpoint, {"assets/me/my_arm/norm_stats.json": stated})
    scaled = processor(checkpoint, openpi=OWN).scaled(np.array([1 + 2e-6]))
    np.testing.assert_allclose([*scaled["state"], *scaled["action_units"][:, 0]], [2, 1e-6, 1])


def test_pictures_are_shrunk_by_pillow_and_centred_on_black(converted):
    frame = np.random.default_rng(0).integers(0, 256, (45, 80, 3), np.uint8)
    picture = processor(converted(), openpi=OWN).picture(frame)
    shrunk = Image.fromarray(frame).resize((28, 15), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(picture, np.pad(shrunk, [(6, 7), (0, 0), (0, 0)]))


def test_alohas_joints_are_adapted_both_ways(converted):
    """The grippers' values are those that openpi's own transforms give for 0.5."""
    checkpoint = converted("pi0", state=14, action=14)
    unit = {"mean": [0] * 14, "std": [1] * 14}
    stated = {"norm_stats": {"state": unit, "actions": unit}}
    policies.write(checkpoint, {"assets/me/my_arm/norm_stats.json": stated})
    aloha = processor(checkpoint, openpi_config="pi0_aloha", openpi={"action_horizon": 10})
    state, answer = np.full(14, 0.5), np.full((1, 32), 0.5)
    sample = aloha.scaled(state)
    learnt = [0.5, -0.5, -0.5, 0.5, 0.5, 0.5, -0.14005592]
    np.testing.assert_allclose(sample["state"], learnt * 2, atol=1e-5)
    actions = aloha.actions(answer, sample)
    np.testing.assert_allclose(actions[0], [1, 0, 0, 1, 1, 1, 0.79008664] * 2, atol=1e-5)
    np.testing.assert_allclose(aloha.normalized(actions, state), answer[:, :14], atol=1e-5)


def test_a_set_holds_the_actions_relative_to_the_state(converted, set_of):
    checkpoint, keys = converted("pi0"), "cameras:[image,wrist_image],delta_actions"
    relative, absolute = (
        set_of(checkpoint, f"model.openpi={{{keys}:{runs}}}")[0] for runs in ("[6,-1]", "[]")
    )
    assert not np.allclose(relative["actions"][:, :6], absolute["actions"][:, :6])
    real = [
        s["actions"] * s["action_units"][0] + s["action_units"][1] for s in (relative, absolute)
    ]
    np.testing.assert_allclose(*real, atol=1e-5)


def test_its_compact_policy_stands_alone(converted, libero, tmp_path, hub_here):
    checkpoint = converted(trained_as=TRAINED)
    expected = act(checkpoint)
    where = [f"model.checkpoint={checkpoint}", f"dataset.path={libero}", "output_dir=out"]
    quick = ["dataset=libero_spatial", "method=plain", "sampler.frames=2", "holdout_frames=0"]
    calib.quantize_policy(*where, *quick, "type=F32", "table=F32")
    shutil.rmtree(checkpoint)
    hub_here.repositories["me/compact"] = tmp_path / "out"
    for location, model in product((tmp_path / "out", "me/compact"), ("auto", "pi05")):
        np.testing.assert_allclose(act(location, model=model), expected, atol=1e-5)


def test_on_the_hub_it_is_settled_without_its_weights(converted, hub_here):
    hub_here.repositories["me/pi"] = converted()
    with pytest.raises(CalibError, match=r"openpi's layout.*model\.openpi_config=pi05_libero"):
        processor("me/pi")
    assert processor("me/pi", openpi_config="pi05_libero").state_width == 8
    assert ("me/pi", "model.safetensors") not in hub_here.downloads
