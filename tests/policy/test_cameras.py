"""Missing, absent, black and padded cameras, in `act` and in what is made from a policy."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from tests.support import groot, policies
from tests.support.observations import noise_for
from tests.support.running import edit_json

A, B = np.random.default_rng(0).integers(1, 256, (2, 30, 40, 3), np.uint8)
PADDED = np.pad(A, [(5, 5), (0, 0), (0, 0)])
SLOTS = ("camera1", "camera2", "camera3")


@pytest.fixture
def warnings(caplog):
    return lambda: [record.message for record in caplog.records if record.levelname == "WARNING"]


def act(policy, **images):
    return policy.act(images, np.linspace(-1, 1, 8), "open the drawer", noise_for(policy))


def state_image_shape(checkpoint, shape):
    features = {
        f"observation.images.{c}": {"type": "VISUAL", "shape": shape} for c in policies.CAMERAS
    }
    state = {"observation.state": {"type": "STATE", "shape": [8]}}
    edit_json(checkpoint / "config.json", input_features=features | state)
    return checkpoint


@pytest.mark.parametrize("name", ["smolvla", "pi0", "pi05", "groot"])
def test_a_camera_is_needed_until_it_is_named_as_absent(name, copy, tmp_path, warnings):
    checkpoint = groot.for_lerobot(tmp_path / "groot") if name == "groot" else copy(name)
    policy = calib.load_policy(checkpoint)
    for images in ({"image": A}, {"image": A, "wrist_image": None}):
        with pytest.raises(CalibError, match=r"no image for .*absent_cameras=\[wrist_image\]"):
            act(policy, **images)
    without = calib.load_policy(checkpoint, absent_cameras=["wrist_image"])
    assert without.cameras == ["observation.images.image"]
    with pytest.raises(CalibError, match="runs without"):
        act(without, image=A, wrist_image=B)
    found = act(without, image=A), act(without, image=A, wrist_image=0 * B)
    policies.set_cameras(checkpoint, "image")
    expected = act(calib.load_policy(checkpoint), image=A)
    assert all(np.array_equal(actions, expected) for actions in found) and not warnings()


@pytest.mark.parametrize(
    ("name", "absent", "message"),
    [
        ("smolvla", ["wrist"], "has no camera 'wrist'"),
        ("smolvla", policies.CAMERAS, "names every camera"),
        ("eo1", "wrist_image", "no way to run without"),
        ("groot", "wrist_image", "no way to run without"),
        ("openvla_oft", "wrist_image", "no way to run without"),
    ],
)
def test_what_cannot_be_absent_is_refused(name, absent, message, tiny):
    with pytest.raises(CalibError, match=message):
        calib.load_policy(tiny(name), absent_cameras=absent)


def test_a_slot_after_the_renamed_ones_was_never_trained(copy, warnings):
    policies.set_cameras(checkpoint := copy("smolvla"), *SLOTS)
    expected = act(calib.load_policy(checkpoint, absent_cameras="camera3"), camera1=A, camera2=B)
    policies.rename_cameras(checkpoint, top="camera1", wrist="camera2")
    policy = calib.load_policy(checkpoint)
    assert np.array_equal(act(policy, wrist=B, top=A), expected)
    assert np.array_equal(act(policy, camera1=A, wrist=B, camera3=0 * B), expected)
    assert not warnings()


@pytest.mark.parametrize("renames", [{}, {"top": "camera1"}])
def test_the_statistics_show_which_cameras_were_trained(renames, copy):
    policies.set_cameras(checkpoint := copy("smolvla"), *SLOTS)
    policies.rename_cameras(checkpoint, **renames)
    filmed = {f"observation.images.{slot}.mean": torch.zeros(3, 1, 1) for slot in SLOTS[:2]}
    save_file(load_file(checkpoint / "pre.safetensors") | filmed, checkpoint / "pre.safetensors")
    policy = calib.load_policy(checkpoint)
    assert act(policy, camera1=A, camera2=B).shape == (4, 7)
    with pytest.raises(CalibError, match=r"no image for the camera observation\.images\.camera2"):
        act(policy, camera1=A)
    with pytest.raises(CalibError, match="camera3, which this policy runs without"):
        act(policy, camera1=A, camera2=B, camera3=B)
    counts = [len(calib.load_policy(checkpoint, absent_cameras=a).cameras) for a in ("camera2", [])]
    assert (len(policy.cameras), *counts) == (2, 1, 3)


def test_zeros_for_a_trained_camera_are_warned_of_once(tiny, warnings):
    policy = calib.load_policy(tiny("smolvla"))
    for _ in range(2):
        act(policy, image=A, wrist_image=0 * B)
    assert ["wrist_image is all zeros" in message for message in warnings()] == [True]


def test_a_set_and_its_compact_policy_carry_the_choice(tiny, set_of):
    seen = set_of(tiny("smolvla"), "content=observations", "model.absent_cameras=[wrist_image]")
    assert list(seen.observation(0).images) == ["observation.images.image"]
    calib.quantize_policy(f"set={seen.path}", "method=imatrix", "output_dir=small")
    assert act(calib.load_policy("small/policy"), image=A).shape == (4, 7)
    assert len(calib.load_policy("small/policy", absent_cameras=[]).cameras) == 2


@pytest.mark.parametrize(
    ("name", "shape", "frame", "warning"),
    [
        ("smolvla", [3, 480, 640], A, None),
        ("smolvla", [480, 640, 3], A[:, :30], "another aspect ratio"),
        ("smolvla", [3, 480, 640], A[:22], "another aspect ratio"),
        ("smolvla", [3, 480, 640], PADDED, "black bars"),
        ("smolvla", [3, 256, 256], A, None),  # The base model's shape, which fine-tuning keeps.
        ("smolvla", [3, 40, 40], PADDED, None),  # It may have been trained on such frames.
        ("pi05", [3, 480, 640], PADDED, None),
        ("eo1", None, PADDED.swapaxes(0, 1), "black bars"),
        ("eo1", None, np.pad(A[:, :30], [(5, 5), (5, 5), (0, 0)]), None),  # A dark scene.
    ],
    ids=range(9),
)
def test_a_frame_unlike_those_of_training_is_warned_of(name, shape, frame, warning, copy, warnings):
    checkpoint = state_image_shape(copy(name), shape) if shape else copy(name)
    assert act(calib.load_policy(checkpoint), image=frame, wrist_image=B).shape == (4, 7)
    assert [warning in message for message in warnings()] == ([True] if warning else [])
