"""LeRobot's real commands drive the toy's ONNX policy through Meta-World.

`make test-robot` runs this. LeRobot turns off Zenoh's scouting and gossip itself, so the server and
its client use only the loopback address that they are given.
"""

import json
import os
import socket
import subprocess
import sys
import time
from importlib.metadata import distribution, distributions
from pathlib import Path

import pytest

pytest.importorskip("lerobot_policy_calib", reason="LeRobot and its plugin are not installed")

from lerobot_robot_stand_in import MOTORS

import calib
from tests.robot.installing import copy_of_the_source, environment_with
from tests.support.running import environment

TASKS = {
    "button-press-topdown-v3": "Press the button from above",
    "drawer-open-v3": "Pull the drawer open",
    "window-open-v3": "Slide the window open",
    "push-v3": "Push the puck to the goal",
}
# A busy computer changes how late each chunk comes. The toy does this task in under half of its
# steps at any delay, whereas it barely opens the drawer of the first two episodes.
EASY = "button-press-topdown-v3"
PATIENCE = 600
_DEADLINES = ("action_starvation_grace", "max_observation_age", "action_timeout", "startup_timeout")
# The toy's chunk then lasts two seconds. If making one takes longer, the simulation waits for it.
# After one such stall LeRobot holds the whole horizon at every step, so the horizon is short.
FPS, HORIZON = 4, 2
CLOCKED = (f"--fps={FPS}", *(f"--inference.{name}_s={PATIENCE}" for name in _DEADLINES))
GUIDED = f"Guiding a chunk: horizon={HORIZON}"


@pytest.fixture(scope="module")
def toy():
    return os.environ["FAST_POLICY"]


def start(name, *flags, python=sys.executable):
    command = [python, Path(sys.executable).with_name(f"lerobot-{name}"), *flags]
    with Path(f"{name}.log").open("w") as log:
        env = environment({"MUJOCO_GL": "osmesa", "PYTHONPATH": None})
        return subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)


def finish(name, *flags, **where):
    with start(name, *flags, **where) as process:
        try:
            assert process.wait(PATIENCE) == 0, Path(f"{name}.log").read_text()
        finally:
            process.kill()


def rollout(task, episodes, *flags, **where):
    robot = [f"--robot.task={task}", f"--robot.episodes={episodes}", "--robot.log=outcomes.json"]
    quiet = ["--play_sounds=false", "--return_to_initial_position=false"]
    flags = (*robot, f"--task={TASKS[task]}", *quiet, *flags)
    finish("rollout", "--robot.type=stand_in", *flags, **where)
    print(outcomes := json.loads(Path("outcomes.json").read_text()))
    return outcomes


def assert_plays_as_calib_evaluate(task, episodes, toy, **where):
    flags = [f"--policy.path={toy}", "--policy.threads=1", "--fps=1000"]
    found = rollout(task, episodes, *flags, **where)
    evaluation = calib.evaluate_policy(
        *(f"model.checkpoint={toy}", "simulator=metaworld", f"simulator.tasks=[{task}]"),
        *(f"simulator.episodes={episodes}", "threads=1", "baseline=null"),
    )
    expected = [(one.success, one.steps) for one in evaluation.policy.score.outcomes]
    assert [(one["success"], one["steps"]) for one in found] == expected


@pytest.mark.parametrize("task", TASKS)
def test_the_plain_mode_plays_the_episodes_of_calib_evaluate(task, toy):
    assert_plays_as_calib_evaluate(task, 3, toy)


def test_so_does_the_robots_install_from_a_git_url(toy, tmp_path):
    """It goes into an environment that has only LeRobot's packages, and changes none of them."""
    clone = copy_of_the_source(tmp_path / "clone")
    git = ["git", "-C", clone, "-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for command in (["init"], ["add", "."], ["commit", "--message=All"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    lines = Path(sys.prefix, "before-calib.txt").read_text().split()
    lerobots = [distribution(line.partition("==")[0]) for line in lines]
    python, site = environment_with(lerobots, tmp_path)
    folders = ("packages/robot", "packages/lerobot", "tests/robot/stand_in")
    urls = [f"git+{clone.as_uri()}#subdirectory={folder}" for folder in folders]
    install = [python, "-m", "pip", "install", "--quiet", *urls]
    subprocess.run(install, check=True, env=environment({"PYTHONPATH": None}))
    added = {one.name for one in distributions(path=[str(site)])}
    assert "vla-calib-robot" in added and not added & {one.name for one in lerobots}
    assert_plays_as_calib_evaluate(EASY, 1, toy, python=python)


def test_real_time_chunking(toy):
    flags = [f"--policy.path={toy}", "--policy.threads=1", "--inference.type=rtc", *CLOCKED]
    flags += ["--inference.queue_threshold=4", f"--inference.rtc.execution_horizon={HORIZON}"]
    outcomes = rollout(EASY, 2, *flags, "--inference.log_level=DEBUG")
    assert [one["success"] for one in outcomes] == [True, True]
    assert GUIDED in Path("rollout.log").read_text()


@pytest.mark.parametrize("mode", ["chunk", "rtc_guided"])
def test_the_policy_server(mode, toy):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp/127.0.0.1:{free.getsockname()[1]}"
    shared = {"deployment": "toy", "semantics": "metaworld"}
    motors = {"shape": [4], "dtype": "float32", "names": MOTORS, "semantics": "metaworld"}
    camera = {"shape": [128, 128, 3], "dtype": "uint8", "kind": "rgb", "semantics": "rgb"}
    execution = {
        "supported_modes": [mode],
        "action_fps": FPS,
        "rtc": {"execution_horizon": HORIZON},
    }
    settings = shared | {
        "log_level": "DEBUG",
        "model": {"repo_or_path": toy, "device": "cpu"},
        "zenoh": {"listen_endpoints": [endpoint]},
        "execution": execution | {"action_deadline_s": PATIENCE, "idle_timeout_s": PATIENCE},
        "features": [
            {"name": "observation.images.top", **camera},
            {"name": "observation.state", **motors},
        ],
        "action_feature": {"name": "action", **motors},
    }
    Path("server.json").write_text(json.dumps(settings))
    with start("policy-server", "--config_path=server.json") as server:
        try:
            while "Deployment warmed" not in (log := Path("policy-server.log").read_text()):
                assert server.poll() is None, log
                time.sleep(0.2)
            asked = shared | {"type": "remote", "endpoint": endpoint, "mode": mode}
            asked["handshake_timeout_s"] = PATIENCE
            flags = [f"--inference.{key}={value}" for key, value in asked.items()]
            outcomes = rollout(EASY, 2, *flags, *CLOCKED)
        finally:
            server.terminate()
    assert [one["success"] for one in outcomes] == [True, True]
    after_warming_up = Path("policy-server.log").read_text().removeprefix(log)
    assert (GUIDED in after_warming_up) == (mode == "rtc_guided")


def test_lerobot_eval_plays_a_batch_in_its_own_metaworld(toy):
    """Its camera is not the one that the toy knows, so no success is expected."""
    world = ["--env.type=metaworld", "--env.task=drawer-open-v3", "--eval.max_episode_steps=10"]
    batch = ["--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false"]
    renames = '--rename_map={"observation.image": "observation.images.top"}'
    finish("eval", f"--policy.path={toy}", *world, *batch, renames, "--output_dir=result")
    assert json.loads(Path("result/eval_info.json").read_text())["overall"]["n_episodes"] == 2
