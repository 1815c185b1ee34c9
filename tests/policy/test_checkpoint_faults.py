"""Checkpoints and datasets that disagree, in each family where they can."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.contracts.model import Moment
from calib.contracts.sampler import Pick
from calib.policy.recognition import open_model
from tests.support import datasets, policies
from tests.support.observations import noise_for, observe
from tests.support.running import edit_json

LEROBOT = ["smolvla", "pi05", "eo1_for_lerobot"]
STEPS = datasets.episode(0)
STATE, ACTION = STEPS["observation/state"], STEPS["action"]


def dataset_of(path, **changes):
    return datasets.rlds(path, [STEPS | changes])


def warnings_of(samples):
    return " ".join(samples.provenance["warnings"])


def scaled(values, name):
    """By the tiny checkpoints' statistics."""
    s = {key: v.numpy() for key, v in policies.statistics(values.shape[-1]).items()}
    if name == "pi05":
        return 2 * (values - s["q01"]) / (s["q99"] - s["q01"]) - 1
    return (values - s["mean"]) / s["std"]


def feed_of(checkpoint, data):
    model = open_model({"plugin": "auto", "checkpoint": str(checkpoint)})
    feed = model.feed(calib.open_dataset(data))
    return feed, Moment(Pick(0, (0,)), feed.dataset.trajectory(0), 0)


@pytest.fixture
def data(tmp_path):
    return dataset_of(tmp_path / "data")


def test_sound_data_raises_no_warning(family, tiny, set_of, data):
    assert warnings_of(set_of(tiny(family), data=data)) == ""


@pytest.mark.parametrize("name", LEROBOT)
def test_statistics_outrank_the_widths_in_the_configuration(name, copy, set_of, data, tmp_path):
    checkpoint = copy(name)
    policies.set_cameras(checkpoint, *policies.CAMERAS, state=6)
    stale = {"action": {"type": "ACTION", "shape": [6]}}
    edit_json(checkpoint / "config.json", output_features=stale)
    sample = set_of(checkpoint, data=data)[0]
    np.testing.assert_allclose(sample["state"], scaled(STATE[0], name), atol=1e-6)
    np.testing.assert_allclose(sample["actions"], scaled(ACTION[:4], name), atol=1e-6)
    narrow = dataset_of(tmp_path / "narrow", **{"observation/state": STATE[:, :6]})
    with pytest.raises(CalibError, match="has 6 state values, and the model needs 8"):
        set_of(checkpoint, data=narrow)


def test_the_marks_of_compiling_are_removed_from_names(family, tiny, copy):
    def marked(named):
        return {name.replace(".", "._orig_mod.", 1): value for name, value in named.items()}

    checkpoint = copy(family)
    for file in checkpoint.glob("model*.safetensors"):
        save_file(marked({n: v.clone() for n, v in load_file(file).items()}), file)
    for file in checkpoint.glob("*.index.json"):
        edit_json(file, weight_map=marked(json.loads(file.read_text())["weight_map"]))
    for file in checkpoint.glob("*.pt"):
        torch.save(marked(torch.load(file)), file)
    both = map(calib.load_policy, (tiny(family), checkpoint))
    assert np.array_equal(*(p.act_on([observe(p)], [noise_for(p)])[0] for p in both))


@pytest.mark.parametrize("name", ["smolvla", "pi05", "eo1", "openvla_oft"])
@pytest.mark.parametrize("signal", ["state", "action"])
def test_one_column_in_other_units_is_announced(name, signal, tiny, set_of, tmp_path):
    key = "observation/state" if signal == "state" else signal
    values = STEPS[key].copy()
    values[:, 3] = np.degrees(values[:, 3] + 1)
    samples = set_of(tiny(name), data=dataset_of(tmp_path / "data", **{key: values}))
    (warning,) = (w for w in samples.provenance["warnings"] if "far outside" in w)
    assert warning.startswith(f"The {signal} of") and "in column 3 (" in warning


@pytest.mark.parametrize(("name", "kept"), [("smolvla", ("mean", "std")), ("pi05", ("q01", "q99"))])
def test_without_extremes_a_spike_is_sound_and_a_shift_is_not(name, kept, copy, set_of, tmp_path):
    checkpoint = copy(name)
    stated = ({key: policies.statistics(width)[key] for key in kept} for width in (8, 7))
    policies.write_statistics(checkpoint, *stated)
    for steps, is_announced in ((1, False), (12, True)):
        state = STATE + 50 * (np.arange(12) < steps)[:, None]
        data = dataset_of(tmp_path / str(steps), **{"observation/state": state})
        assert ("far outside" in warnings_of(set_of(checkpoint, data=data))) == is_announced


def test_a_gripper_of_another_convention_is_announced(set_of, data, tmp_path):
    learnt = policies.statistics(7)
    for name, value in {"min": 0, "max": 1, "mean": 0.5, "std": 0.5}.items():
        learnt[name][6] = value
    samples = set_of(policies.eo1(tmp_path / "eo1", action=learnt), data=data)
    assert "column 6 (0 to 1)" in warnings_of(samples) and "gripper" in warnings_of(samples)


@pytest.mark.parametrize(("name", "most"), [("smolvla", 48), ("pi05", 200)])
def test_a_prompt_that_is_cut_is_announced(name, most, tiny, set_of, tmp_path):
    data = dataset_of(tmp_path / "data", language_instruction=["open the drawer " * 100] * 12)
    samples = set_of(tiny(name), data=data)
    assert len(samples[0]["input_ids"]) == most and "truncated" in warnings_of(samples)


@pytest.mark.parametrize("name", ["smolvla", "pi05"])
@pytest.mark.parametrize(
    ("cameras", "renames", "expected"),
    [
        ("wrist depth_camera_rgb", {}, "depth_camera_rgb wrist"),
        ("top_image wrist45_image image", {}, "image wrist45_image"),
        ("wrist side front", {"front": "camera1", "side": "camera2"}, "front side"),
        ("wrist_image image", {"image": "camera1", "image2": "camera2"}, "image wrist_image"),
    ],
)
def test_which_cameras_fill_the_slots(name, cameras, renames, expected, copy, tmp_path):
    checkpoint = copy(name)
    policies.set_cameras(checkpoint, "camera1", "camera2", "camera3")
    policies.rename_cameras(checkpoint, **renames)
    steps = {key: values for key, values in STEPS.items() if key not in datasets.CAMERAS}
    steps |= {f"observation/{camera}": STEPS[datasets.CAMERAS[0]] for camera in cameras.split()}
    feed, _ = feed_of(checkpoint, datasets.rlds(tmp_path / "data", [steps]))
    assert feed.cameras == {
        f"observation.images.camera{slot}": f"observation/{camera}"
        for slot, camera in enumerate(expected.split(), start=1)
    }


@pytest.mark.parametrize("name", LEROBOT)
def test_a_renaming_that_swaps_cameras_is_applied_once(name, copy, data):
    checkpoint = copy(name)
    policies.rename_cameras(checkpoint, image="wrist_image", wrist_image="image")
    feed, moment = feed_of(checkpoint, data)
    expected = [feed.dataset.images(0, [0], camera)[0] for camera in datasets.CAMERAS[::-1]]
    assert list(feed.cameras.values()) == list(datasets.CAMERAS[::-1])
    inputs = feed.processor.inputs(
        feed.observation(moment, feed.frames([moment])), np.zeros((4, 32))
    )
    assert np.array_equal(inputs.pictures, expected)


@pytest.mark.parametrize("name", LEROBOT)
def test_renamed_state_and_action_keys_are_read(name, copy, set_of, tmp_path):
    checkpoint, data = copy(name), datasets.lerobot(tmp_path / "data", [STEPS], image_mode="RGB")
    (file,) = data.rglob("*.parquet")
    table = pq.read_table(file)
    features = json.loads((data / "meta/info.json").read_text())["features"]
    renames = {"joints": "observation.state", "command": "action"}
    for old, key in renames.items():
        table = table.append_column(old, [[-np.float32(row) for row in table[key].to_pylist()]])
        features[old] = features[key]
    pq.write_table(table, file)
    edit_json(data / "meta/info.json", features=features)
    policies.set_step(checkpoint, "rename_observations_processor", rename_map=renames)
    sample = set_of(checkpoint, data=data)[0]
    np.testing.assert_allclose(sample["state"], scaled(-STATE[0], name), atol=1e-6)
    np.testing.assert_allclose(sample["actions"], scaled(-ACTION[:4], name), atol=1e-6)


@pytest.mark.parametrize("name", LEROBOT)
@pytest.mark.parametrize("step", ["relative_actions_processor", "delta_actions_processor", None])
def test_relative_actions_go_both_ways_and_spare_excluded_joints(name, step, tiny, copy, data):
    checkpoint, joints = copy(name), [*"abcdef", "left_gripper.pos"]
    settings = {"relative_exclude_joints": ["gripper"], "action_feature_names": joints}
    edit_json(checkpoint / "config.json", use_relative_actions=True, **({} if step else settings))
    if step:
        own = {"enabled": True, "exclude_joints": ["gripper"], "action_names": joints}
        policies.set_step(checkpoint, step, **own)
    feed, moment = feed_of(checkpoint, data)
    expected = scaled(ACTION[:4] - [*STATE[0, :6], 0], name)
    np.testing.assert_allclose(feed.prepare(moment)["actions"], expected, atol=1e-6)
    absolute, relative = map(calib.load_policy, (tiny(name), checkpoint))
    seen, noise = observe(absolute), noise_for(absolute)
    shift = relative.act_on([seen], [noise])[0] - absolute.act_on([seen], [noise])[0]
    np.testing.assert_allclose(shift, [[*seen.state[:6], 0]] * 4, atol=1e-5)


@pytest.mark.parametrize("name", LEROBOT)
def test_an_unknown_step_is_refused_unless_it_is_off(name, copy, data):
    checkpoint = copy(name)
    policies.set_step(checkpoint, "joint_affine_processor", enabled=False)
    feed_of(checkpoint, data)
    policies.set_step(checkpoint, "joint_reorder_processor", order=[1, 0])
    with pytest.raises(CalibError, match="processor step joint_reorder_processor"):
        feed_of(checkpoint, data)


@pytest.mark.parametrize("name", LEROBOT)
@pytest.mark.parametrize("signal", ["state", "action"])
def test_nan_in_lerobots_statistics_is_refused(name, signal, copy, set_of):
    checkpoint = copy(name)
    stated = {"state": policies.statistics(8), "action": policies.statistics(7)}
    stated[signal]["mean"][0] = stated[signal]["q01"][0] = np.nan
    policies.write_statistics(checkpoint, **stated)
    for use in (calib.load_policy, set_of):
        with pytest.raises(CalibError, match=f"{signal} (mean|q01) is not a list of finite"):
            use(checkpoint)
    assert np.isfinite(set_of(checkpoint, "model.statistics=dataset")[0]["action_units"]).all()


@pytest.mark.parametrize(
    ("signal", "changes", "message"),
    [
        ("action", {"q01": [np.nan] * 7}, "action q01 is not a list of finite"),
        ("action", {"q99": [None] + [1] * 6}, "action q99 is not a list of finite"),
        ("action", {"min": [[1], 1]}, "action min is not a list of finite"),
        ("proprio", {"q01": "n/a"}, "proprio q01 is not a list of finite"),
        ("action", {"q99": [1] * 6}, "min has 7 values, and its q99 has 6"),
        ("action", {"q01": [2] * 7}, "q99 less q01 is negative"),
        ("action", {"mask": [True] * 6}, "mask is not 7 values"),
    ],
)
def test_damaged_statistics_of_openvla_are_refused(signal, changes, message, copy, set_of):
    file = copy("openvla_oft") / "dataset_statistics.json"
    stated = json.loads(file.read_text())
    stated["libero_spatial_no_noops"][signal] |= changes
    file.write_text(json.dumps(stated))
    for use in (calib.load_policy, set_of):
        with pytest.raises(CalibError, match=message):
            use(file.parent)


@pytest.mark.parametrize("damage", ["n/a", [None] * 7, [[1], 1], [1] * 6])
def test_damaged_statistics_of_eo1_are_refused(damage, copy, set_of):
    file = copy("eo1") / "processor_config.json"
    stated = json.loads(file.read_text())
    stated["robot_config"]["stats"]["lab.arm"]["action"]["mean"] = damage
    file.write_text(json.dumps(stated))
    for use in (calib.load_policy, set_of):
        with pytest.raises(CalibError, match="checkpoint's action mean"):
            use(file.parent)


def test_eo1_without_robots_takes_the_datasets_statistics(copy, set_of, data):
    checkpoint = copy("eo1")
    edit_json(checkpoint / "processor_config.json", robot_config=None)
    samples = set_of(checkpoint, "model.statistics=dataset", data=data)
    expected = (STATE[0] - STATE.mean(axis=0)) / STATE.std(axis=0)
    np.testing.assert_allclose(samples[0]["state"], expected, atol=1e-5)
    assert warnings_of(samples) == ""
    for refused in ("model.statistics=checkpoint", "model.robot=arm"):
        with pytest.raises(CalibError, match="describes no robot"):
            set_of(checkpoint, refused)


def test_a_huge_chunk_is_refused_at_once(tiny, copy, set_of):
    with pytest.raises(CalibError, match=r"model\.chunk.*1024"):
        set_of(tiny("openvla_oft"), "model.chunk=100000000")
    for key in ("chunk_size", "max_action_dim"):
        edit_json(copy("pi05", key) / "config.json", **{key: 10**8})
        with pytest.raises(CalibError, match=r"100,?000,?000"):
            set_of(key)


def test_rynnvalues_quantile_bins_lie_between_their_edges(copy):
    checkpoint, edges = copy("rynnvalue"), [n**2 / 10 for n in range(17)]
    bins = {"support_transform": "quantile", "encoding": "two_hot", "bin_edges": edges}
    edit_json(checkpoint / "config.json", value_tokenizer_config=bins)
    tensors = {n: v.clone() for n, v in load_file(checkpoint / "model.safetensors").items()}
    tensors["value_heads.0.proj.final_layer.bias"][3] = 100
    save_file(tensors, checkpoint / "model.safetensors")
    policy = calib.load_policy(checkpoint)
    np.testing.assert_allclose(policy.act_on([observe(policy)])[0], (0.9 + 1.6) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("stated", "chosen", "is_causal"),
    [
        (None, "auto", False),
        ("sdpa", "auto", True),
        (None, "causal", True),
        ("sdpa", "isolated", 0),
    ],
)
def test_rynnvalues_mask(stated, chosen, is_causal, copy, set_of):
    checkpoint = copy("rynnvalue")
    edit_json(checkpoint / "config.json", attn_implementation=stated)
    allowed = set_of(checkpoint, f"model.attention={chosen}")[0]["attention_allowed"]
    assert np.array_equal(allowed, np.tri(len(allowed), dtype=bool)) == is_causal
