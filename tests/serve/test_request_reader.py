"""Which key of a request goes where."""

import numpy as np
import pytest

from calib import CalibError
from calib.base.notices import recording
from calib.serve.request_reader import RequestReader
from calib.serve.settings import ServeSettings
from tests.serve.robots import Demands, image

# The main view has the level 1, and the wrists 2 and 3. None comes in that order.
LIBERO = {"observation/wrist_image": image(2), "observation/image": image(1)}
LIBERO |= {"observation/state": np.arange(8.0), "prompt": "pick"}
DROID = {"observation/wrist_image_left": image(2), "observation/exterior_image_1_left": image(1)}
DROID |= {"observation/gripper_position": 7.0, "observation/joint_position": np.arange(7.0)}
DROID |= {"prompt": b"pick"}
_VIEWS = {"cam_low": 9, "cam_right_wrist": 3, "cam_left_wrist": 2, "cam_high": 1}
ALOHA = {"images": {name: image(level).transpose(2, 0, 1) for name, level in _VIEWS.items()}}
ALOHA |= {"state": np.arange(8.0)}
OFT = {"right_wrist_image": image(3), "left_wrist_image": image(2), "full_image": image(1)}
OFT |= {"state": list(range(8)), "instruction": "pick"}


def observe(request, cameras, processor=None, /, **keys):
    reader = RequestReader(Demands(cameras, 8, **processor or {}), ServeSettings.parse(keys))
    return reader.observation(request, reader.camera_keys(request))


def levels(observation):
    return {camera: frames.mean() for camera, frames in observation.images.items()}


@pytest.mark.parametrize("request_", [LIBERO, DROID, ALOHA, OFT], ids=range(4))
@pytest.mark.parametrize(
    "cameras",
    [
        ("observation.images.top",),
        ("image", "wrist_image"),
        ("observation.images.image", "observation.images.image2"),
        ("camera1", "camera2"),
        ("base_0_rgb", "left_wrist_0_rgb"),
    ],
)
def test_upstreams_layouts(request_, cameras):
    protocol = "openvla" if request_ is OFT else "openpi"
    seen = observe(request_, cameras, prompt="pick", protocol=protocol)
    assert levels(seen) == dict(zip(cameras, (1, 2), strict=False))
    assert seen.state.tolist() == list(range(8)) and seen.task == "pick"
    assert seen.images[cameras[0]].shape == (1, 8, 8, 3)


def test_sides_and_own_names_outrank_order():
    assert list(
        levels(observe(ALOHA, ("right_hand", "left_hand", "head"), prompt="a")).values()
    ) == [
        3,
        2,
        1,
    ]
    assert levels(observe(ALOHA, ("cam_low", "cam_high"), prompt="a")) == {
        "cam_low": 9,
        "cam_high": 1,
    }
    own = LIBERO | {"observation/side": image(5), "observation.images.front": image(4)}
    cameras = ("observation.images.side", "observation.images.front")
    assert list(levels(observe(own, cameras)).values()) == [5, 4]


def test_no_other_view_stands_in_for_one_that_has_dropped_out():
    assert levels(observe(LIBERO, ("wrist",))) == {"wrist": 2}
    for request in (LIBERO | {"observation/wrist_image": None}, LIBERO | {"images/wrist": b""}):
        with pytest.raises(CalibError, match="no image for wrist"):
            observe(request, ("wrist",))


def test_an_absent_camera_keeps_its_role():
    absent = {"needs_every_camera": False, "absent_cameras": ("camera1",)}
    assert levels(observe(LIBERO, ("camera1", "camera2"), absent)) == {"camera2": 2}
    with pytest.raises(CalibError, match="runs without"):
        observe(LIBERO, ("camera1", "camera2"), absent, cameras={"camera1": "a"})


def test_zeros_and_masks_only_hold_a_place():
    cameras, request = ("base", "right"), {"state": np.zeros(8), "prompt": "pick"}
    zeros = request | {"image": {"base": image(1), "right": image(0)}}
    masked = request | {"image": {"base": image(1), "right": image(9)}}
    masked["image_mask"] = {"base": True, "right": False}
    spare = {"needs_every_camera": False, "spare_cameras": ("right",)}
    assert [levels(observe(asked, cameras, spare)) for asked in (zeros, masked)] == [
        {"base": 1}
    ] * 2
    with pytest.raises(CalibError, match="no image for right"):
        observe(masked, cameras)
    with pytest.raises(CalibError, match="no image for right"):
        observe(zeros, cameras, spare, cameras={"right": "sensors/hand"})


@pytest.mark.parametrize(
    ("bars", "processor", "keys", "is_cut"),
    [
        ([(7, 8), (0, 0)], {}, {}, True),
        ([(0, 0), (7, 8)], {"frame_sizes": {"top": (640, 480)}}, {}, True),
        ([(7, 8), (0, 0)], {"frame_sizes": {"top": (40, 40)}}, {}, False),
        ([(7, 8), (0, 0)], {"centres_frames": True}, {}, False),
        ([(7, 8), (0, 0)], {}, {"keep_bars": True}, False),
        ([(15, 0), (0, 0)], {}, {}, False),  # A black sky.
    ],
)
def test_the_bars_of_openpis_clients_are_removed(bars, processor, keys, is_cut):
    frame = image(5, 40)[sum(bars[0]) :, sum(bars[1]) :]
    padded = np.pad(frame, [*bars, (0, 0)])
    with recording() as warnings:
        seen = observe(LIBERO | {"observation/image": padded}, ("top",), processor, **keys)
    assert any("keep_bars=true" in warning for warning in warnings) == is_cut
    assert np.array_equal(seen.images["top"][0], frame if is_cut else padded)


def test_zeros_for_a_needed_camera_are_refused_unless_they_are_allowed():
    cameras, dropout = ("image", "wrist_image"), LIBERO | {"observation/wrist_image": image(0)}
    with pytest.raises(CalibError, match=r"wrist_image' is all zeros.*allow_black_images=true"):
        observe(dropout, cameras)
    seen = observe(dropout, cameras, allow_black_images=True)
    assert levels(seen) == {"image": 1, "wrist_image": 0}
    with recording() as warnings:
        observe(dropout | {"observation/image": image(0)}, cameras)
    assert "Every image of a request is all zeros" in warnings[0]


def test_lerobots_own_keys():
    request = {"observation.images.top": image(4), "observation.state": np.arange(8), "prompt": "a"}
    assert observe(request, ("observation.images.top",)).state.tolist() == list(range(8))


def test_slots_that_were_never_trained_stay_empty():
    slots = {"needs_every_camera": False, "spare_cameras": ("camera2",)}
    assert levels(observe(LIBERO, ("front", "camera2"), slots)) == {"front": 1}


def test_mapped_keys():
    request = {"eyes": {"a": image(4)}, "q": [1] * 7, "grip": np.array(2), "goal": "lift"}
    keys = {"cameras": {"slot": "eyes/a"}, "state": ["grip", "q"], "prompt_key": "goal"}
    seen = observe(request, ("top",), {"aliases": {"slot": "top"}}, **keys)
    assert (levels(seen), seen.state[0], seen.task) == ({"top": 4}, 2, "lift")


def test_floats_from_zero_to_one_give_the_same_pixels():
    pixels = np.arange(256, dtype=np.uint8).reshape(16, 16, 1).repeat(3, axis=2)
    request = LIBERO | {"observation/image": (pixels / np.float32(255)).transpose(2, 0, 1)}
    assert np.array_equal(observe(request, ("top",)).images["top"][0], pixels)


@pytest.mark.parametrize(
    ("request_", "keys", "message"),
    [
        (LIBERO, {"cameras": {"tpo": "a"}}, "no such camera. Did you mean 'top'"),
        (LIBERO, {"cameras": {"top": "a"}}, "no image for top; .*Send it as a, or"),
        (LIBERO, {"cameras": {"wrist": "observation/image"}}, "no image for top"),
        (ALOHA, {}, "no prompt; its keys are: 'images/cam_low'.*prompt=TEXT"),
        (ALOHA | {"task": "pick"}, {"prompt": "a"}, "no prompt; .*'task'.*prompt_key=KEY"),
        (DROID | {"observation/gripper_position": None}, {}, "no state"),
        (LIBERO | {"observation/image": image(9) / 2}, {}, "its range is unknown"),
        (LIBERO | {"observation/image": image(9).tolist()}, {}, "Send a NumPy array"),
        (LIBERO | {"prompt": "é".encode("latin-1")}, {}, "not UTF-8"),
    ],
)
def test_what_does_not_fit_is_named(request_, keys, message):
    with pytest.raises(CalibError, match=message):
        observe(request_, ("top", "wrist"), **keys)
