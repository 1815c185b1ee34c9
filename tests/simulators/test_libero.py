"""LIBERO's rules. The tests on the real simulator take minutes, and need its assets."""

import gc
import os
from contextlib import closing
from importlib.util import find_spec

import numpy as np
import pytest

import calib
from calib import CalibError
from calib.base import registry
from calib.cli.composition import compose_request
from calib.plugins.simulators.libero import axis_angle, find_assets
from tests.support import policies

ASSETS = os.environ.get("LIBERO_ASSETS")
DRAWER = "pick_up_the_black_bowl_in_the_top_drawer_of_the_wooden_cabinet_and_place_it_on_the_plate"
real = pytest.mark.skipif(
    not (ASSETS and find_spec("libero")),
    reason="needs the extra `libero`, and a clone of LIBERO in LIBERO_ASSETS",
)


def config(preset, *overrides):
    keys = [f"simulator.{override}" for override in overrides]
    return compose_request("evaluate", [f"simulator={preset}", *keys]).config["simulator"]


@pytest.mark.parametrize(
    ("preset", "overrides", "expected"),
    [
        ("libero", [], (220, 50, None, 0, 256)),
        ("libero_openpi", ["suite=libero_10"], (520, 50, 5, 7, 256)),
        ("libero_lerobot", [], (280, 10, "checkpoint", 1000, 360)),
        ("libero_groot", ["suite=libero_goal"], (720, 20, 8, 0, 256)),
        ("libero", ["max_steps=9"], (9, 50, None, 0, 256)),
    ],
)
def test_each_familys_protocol(preset, overrides, expected):
    _, options = registry.parse("simulator", config(preset, *overrides))
    keys = ("max_steps", "episodes", "actions_per_chunk", "scene_seed", "image_size")
    assert tuple(getattr(options, key) for key in keys) == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [("first_seed=1", "has 50 initial states"), ("suite=spatial", r"^simulator.suite=[^\n]*$")],
)
def test_what_is_refused_before_libero_is_imported(override, message):
    with pytest.raises(CalibError, match=message):
        registry.build("simulator", config("libero", override))


@pytest.mark.parametrize("angle", [0, 1, np.pi, 5])
def test_the_angle_is_not_wrapped(angle):
    axis = np.array([0.6, 0, -0.8])
    quaternion = np.append(axis * np.sin(angle / 2), np.cos(angle / 2))
    np.testing.assert_allclose(axis_angle(quaternion), axis * angle, atol=1e-12)


def test_assets_are_found_in_a_clone(tmp_path):
    assets = tmp_path / "my clone/libero/libero/assets"
    (assets / "scenes").mkdir(parents=True)
    with pytest.raises(CalibError, match="does not hold LIBERO's assets"):
        find_assets("my clone")
    (assets / "articulated_objects").mkdir()
    assert find_assets("my clone") == find_assets(str(assets)) == assets


@real
def test_a_later_episode_equals_that_of_liberos_own_sequential_loop():
    keys = f"assets={ASSETS}", "image_size=64", "wait_steps=1", "gripper=openx"
    simulator, action = registry.build("simulator", config("libero", *keys)), np.full(7, 0.25)
    with closing(simulator.open(DRAWER)) as world:
        world.reset(1)
        world.step(action)
        found = world.image("image"), world.image("wrist_image"), world.state()
        task = world._task

    from libero.libero.envs import OffScreenRenderEnv
    from robosuite.utils.transform_utils import quat2axisangle

    theirs = OffScreenRenderEnv(bddl_file_name=task.definition, camera_heights=64, camera_widths=64)
    theirs.seed(0)
    for episode in range(2):
        theirs.reset()
        theirs.set_init_state(task.initial_states[episode])
    theirs.step([0, 0, 0, 0, 0, 0, -1])
    seen, *_ = theirs.step([*action[:6], 1])
    theirs.close()
    gc.collect()  # Its renderer frees whichever context is current.
    pose = seen["robot0_eef_pos"], quat2axisangle(seen["robot0_eef_quat"])
    assert np.array_equal(found[0], seen["agentview_image"][::-1, ::-1])
    assert np.array_equal(found[1], seen["robot0_eye_in_hand_image"][::-1, ::-1])
    assert np.array_equal(found[2], np.concatenate([*pose, seen["robot0_gripper_qpos"]]))


@real
def test_a_test_checkpoint_plays_whole_episodes_side_by_side(tmp_path):
    checkpoint = policies.smolvla(tmp_path / "tiny", ("image", "image2"), chunk_size=55)
    evaluation = calib.evaluate_policy(
        *("simulator=libero", f"simulator.assets={ASSETS}", f"simulator.tasks={DRAWER}"),
        *("simulator.episodes=2", f"model.checkpoint={checkpoint}"),
    )
    assert [outcome.steps for outcome in evaluation.policy.score.outcomes] == [220, 220]
