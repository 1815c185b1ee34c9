"""What LeRobot's plugin leaves to calib, with no LeRobot. tests/robot runs the real commands."""

import json

import numpy as np
import pytest

import calib
from calib.plugins.targets.onnx.lerobot import lerobot_commands, lerobot_config
from calib.serve.lerobot import LeRobotAdapter
from tests.support import groot, policies
from tests.support.observations import noise_for, observe
from tests.support.targets import model_at

TOP, WRIST, FIRST, SECOND, THIRD = (
    f"observation.images.{name}" for name in ("top", "wrist", "camera1", "camera2", "camera3")
)
MOTORS = [f"joint{number}.pos" for number in range(7)]


@pytest.fixture(scope="module")
def fine_tune(tmp_path_factory):
    """As from smolvla_base: with its three slots and its state's width, and two cameras renamed."""
    path = tmp_path_factory.mktemp("lerobot") / "policy"
    policies.smolvla(path, n_action_steps=3, action_feature_names=MOTORS, state=7)
    policies.set_cameras(path, "camera1", "camera2", "camera3", "empty_camera_0", state=6)
    policies.rename_cameras(path, wrist="camera1", top="camera2")
    return path


@pytest.fixture(scope="module")
def adapter(fine_tune):
    return LeRobotAdapter(calib.load_policy(fine_tune, absent_cameras=["camera3"]))


def batch_of(seen, keys=None):
    images = {
        (keys or {}).get(name, name): np.float32([one.images[name] for one in seen]) / 255
        for name in seen[0].images
    }
    state = {"observation.state": np.float32([one.state for one in seen])}
    channels_first = {key: own.transpose(0, 3, 1, 2) for key, own in images.items()}
    return channels_first | state | {"task": [one.task for one in seen], "action": None}


def test_the_configuration_keeps_what_lerobot_goes_by(fine_tune):
    config = lerobot_config(model_at(fine_tune))
    assert list(config["input_features"]) == [FIRST, SECOND, THIRD, "observation.state"]
    assert config["input_features"]["observation.state"]["shape"] == [7]
    assert (config["chunk_size"], config["n_action_steps"]) == (4, 3)
    assert config["action_feature_names"] == MOTORS
    assert config["rename_map"] == {WRIST: FIRST, TOP: SECOND}
    command = lerobot_commands(model_at(fine_tune))[-1]
    assert command.endswith(f"--rename_map='{json.dumps(config['rename_map'])}'")


@pytest.mark.parametrize("make", [groot.for_lerobot, policies.eo1_for_lerobot])
def test_other_families_that_lerobot_saved(make, tmp_path):
    path = make(tmp_path / "policy")
    policy, config = calib.load_policy(path), lerobot_config(model_at(path))
    seen, noise = observe(policy), noise_for(policy)
    batch = batch_of([seen])
    assert config["input_features"].keys() <= batch.keys()
    (found,) = LeRobotAdapter(policy).chunks(batch, noise[None])
    assert found.shape == (config["chunk_size"], *config["output_features"]["action"]["shape"])
    np.testing.assert_array_equal(found, policy.act(seen.images, seen.state, seen.task, noise))


def test_a_checkpoint_that_is_not_lerobots_gets_no_command(tiny_openvla):
    assert lerobot_commands(model_at(tiny_openvla)) == []


@pytest.mark.parametrize("keys", [{}, {WRIST: FIRST}, {WRIST: FIRST, TOP: SECOND}])
def test_a_batch_under_either_name_gets_the_policys_own_actions(keys, adapter):
    policy = adapter.policy
    seen = [observe(policy, seed, "push " * (1 + seed)) for seed in range(2)]
    noise = np.stack([noise_for(policy, seed) for seed in range(2)])
    batch = batch_of(seen, keys) | {"observation.images.only_recorded": np.zeros((2, 3, 8, 8))}
    np.testing.assert_array_equal(adapter.chunks(batch, noise), policy.act_on(seen, noise))


def test_a_name_that_is_a_slot_means_that_slot(tmp_path):
    path = policies.smolvla(tmp_path / "policy", ("top", "wrist"))
    policies.rename_cameras(path, top="wrist", wrist="top")
    swapped = LeRobotAdapter(calib.load_policy(path))
    assert swapped.camera_keys([TOP, WRIST]) == {TOP: WRIST, WRIST: TOP}


def test_every_byte_of_an_image_comes_back(adapter):
    image = np.arange(768).reshape(16, 16, 3).astype(np.uint8)
    batch = batch_of([calib.Observation({TOP: image, WRIST: image}, np.zeros(7), "go")])
    np.testing.assert_array_equal(adapter.observations(batch)[0].images[TOP], image)


@pytest.mark.parametrize("shape", [(3, 7), (2, 3, 7)])
def test_left_over_actions_are_in_real_units(shape, adapter):
    left_over = np.random.default_rng(0).uniform(-1, 1, shape)
    batch = batch_of([observe(adapter.policy, seed) for seed in range(2)]) | {"task": "go"}
    found = adapter.chunks(batch, None, left_over, delay=3)
    np.testing.assert_allclose(found[:, :3], np.broadcast_to(left_over, (2, 3, 7)), atol=1e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda b: b.pop(TOP),
            r'for \S+camera2.*--rename_map.*absent_cameras=\["top", "camera3"\]',
        ),
        (lambda b: b.update(task=""), "as --task"),
        (lambda b: b.update({TOP: b[TOP] * 255}), "not between 0 and 1"),
        (lambda b: b.update({TOP: b[TOP].transpose(0, 2, 3, 1)}), "batch, 3, height, width"),
        (lambda b: b.update({"observation.state": np.zeros((1, 6))}), r"takes \[7\]"),
    ],
)
def test_a_batch_that_would_be_misread_is_refused(change, message, adapter):
    change(batch := batch_of([observe(adapter.policy)]))
    with pytest.raises(calib.CalibError, match=message):
        adapter.chunks(batch, None)
