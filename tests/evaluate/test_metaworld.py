import json
from contextlib import closing

import numpy as np
import pytest

from calib import CalibError
from calib.base import registry
from calib.cli.composition import compose_request
from calib.evaluate.rollout import list_starts
from tests.support.running import succeed

ACTION = np.array([0.5, 0.5, -0.5, 1], np.float32)


def simulator(*overrides, preset="metaworld"):
    request = compose_request("evaluate", [f"simulator={preset}", *overrides])
    return registry.build("simulator", request.config["simulator"])


def play(environment, seed):
    environment.reset(seed)
    first = environment.image("top")
    for _ in range(20):
        environment.step(ACTION)
    return np.concatenate([first, environment.image("top"), environment.state()], axis=None)


def test_an_episode_depends_on_its_seed_alone_while_other_worlds_come_and_go():
    world = simulator()
    with closing(world.open("push-v3")) as used:
        fresh = play(used, 3)
        with closing(world.open("drawer-open-v3")) as other:
            play(other, 3)
            assert not np.array_equal(play(used, 4), fresh)
        np.testing.assert_array_equal(play(used, 3), fresh)


def test_the_lerobot_preset_shows_what_meta_worlds_own_renderer_does_under_lerobots_settings():
    world = simulator(preset="metaworld_lerobot")
    with closing(world.open("drawer-open-v3")) as environment:
        environment.reset(1000)
        found = environment.image("image"), environment.state()
    script = """if True:
        import metaworld, numpy
        suite = metaworld.MT1(task := "drawer-open-v3", seed=42)
        world = suite.train_classes[task](render_mode="rgb_array", camera_name="corner2")
        world.set_task(suite.train_tasks[0])
        world.model.cam_pos[2] = 0.75, 0.075, 0.7
        world.reset()
        world._freeze_rand_vec, world.seeded_rand_vec = False, True
        world.seed(1000)
        state = world.reset()[0][:4]
        numpy.savez("own.npz", image=numpy.rot90(world.render(), 2), state=state)
    """
    succeed("-c", script)  # Its renderer would take over this process's.
    own = np.load("own.npz")
    np.testing.assert_array_equal(found[0], own["image"])
    np.testing.assert_allclose(found[1], own["state"], atol=1e-6)


def test_tasks_are_chosen_by_pattern_and_worded_by_key_or_file(tmp_path):
    assert len(list_starts(simulator())) == 40
    texts = {"window-open-v3": "Open it", "window-close-v3": "Shut it"}
    (tmp_path / "words.json").write_text(json.dumps({"TASK_DESCRIPTIONS": texts}))
    starts = list_starts(
        simulator(
            *("simulator.tasks='window-*'", "simulator.episodes=1", "simulator.first_seed=50"),
            *(
                "simulator.instructions_file=words.json",
                "simulator.instructions={window-open-v3:Go}",
            ),
        )
    )
    assert [(s.task, s.seed, s.instruction) for s in starts] == [
        ("window-open-v3", 50, "Go"),
        ("window-close-v3", 50, "Shut it"),
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("simulator.tasks=push-v2", "Did you mean 'push-v3'"),
        ("simulator.tasks=reach-v3", "no instruction for reach-v3"),
        ("simulator.instructions={psuh-v3:Go}", "names no task: 'psuh-v3'"),
        ("simulator.camera=side", "simulator.camera='side' is not valid"),
        ("simulator.episodes=0", "simulator.episodes=0 is not valid"),
    ],
)
def test_mistakes_are_named(override, message):
    with pytest.raises(CalibError, match=message):
        list_starts(simulator(override))


def test_a_user_without_a_renderer_is_told_what_to_install(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr("sys.platform", "linux")
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(CalibError, match="apt install libosmesa6"):
        simulator()


def test_triton_is_loaded_before_osmesa(tmp_path):
    """The real one, which comes with torch's CUDA builds, crashes in the other order."""
    (tmp_path / "triton.py").write_text("import sys\nassert 'OpenGL.osmesa' not in sys.modules")
    program = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n"
        "from calib.plugins.simulators.rendering import import_mujoco\n"
        "import_mujoco('metaworld')\n"
        "assert 'OpenGL.osmesa' in sys.modules\n"
        "import triton"
    )
    succeed("-c", program, env={"MUJOCO_GL": "osmesa"}, fresh=True)
