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
from pathlib import Path

import pytest

pytest.importorskip("lerobot_policy_calib", reason="LeRobot and its plugin are not installed")

from lerobot_robot_stand_in import MOTORS

import calib
from tests.support.running import environment

TASKS = {
    "drawer-open-v3": "Pull the drawer open",
    "window-open-v3": "Slide the window open",
    "push-v3": "Push the puck to the goal",
}
EASY = "drawer-open-v3"
# The toy's chunk then lasts a second. If a busy computer needs longer, the simulation waits.
SLOW = ("--fps=8", "--inference.action_starvation_grace_s=10")


@pytest.fixture(scope="module")
def toy():
    return os.environ["FAST_POLICY"]


def start(name, *flags):
    command = [Path(sys.executable).with_name(f"lerobot-{name}"), *flags]
    with Path(f"{name}.log").open("w") as log:
        env = environment({"MUJOCO_GL": "osmesa"})
        return subprocess.Popen(command, env=env, stdout=log, stderr=subprocess.STDOUT)


def finish(name, *flags):
    with start(name, *flags) as process:
        try:
            assert process.wait(600) == 0, Path(f"{name}.log").read_text()
        finally:
            process.kill()


def rollout(task, episodes, *flags):
    robot = [f"--robot.task={task}", f"--robot.episodes={episodes}", "--robot.log=outcomes.json"]
    quiet = ["--play_sounds=false", "--return_to_initial_position=false"]
    finish("rollout", "--robot.type=stand_in", *robot, f"--task={TASKS[task]}", *quiet, *flags)
    print(outcomes := json.loads(Path("outcomes.json").read_text()))
    return outcomes


@pytest.mark.parametrize("task", TASKS)
def test_the_plain_mode_plays_the_episodes_of_calib_evaluate(task, toy):
    found = rollout(task, 4, f"--policy.path={toy}", "--policy.threads=1", "--fps=1000")
    evaluation = calib.evaluate_policy(
        *(f"model.checkpoint={toy}", "simulator=metaworld", f"simulator.tasks=[{task}]"),
        *("simulator.episodes=4", "threads=1", "baseline=null"),
    )
    expected = [(one.success, one.steps) for one in evaluation.policy.score.outcomes]
    assert [(one["success"], one["steps"]) for one in found] == expected


def test_real_time_chunking(toy):
    flags = [f"--policy.path={toy}", "--policy.threads=1", "--inference.type=rtc", *SLOW]
    flags += ["--inference.queue_threshold=4", "--inference.rtc.execution_horizon=4"]  # of 8
    assert any(one["success"] for one in rollout(EASY, 2, *flags))


@pytest.mark.parametrize("mode", ["chunk", "rtc_guided"])
def test_the_policy_server(mode, toy):
    with socket.create_server(("127.0.0.1", 0)) as free:
        endpoint = f"tcp/127.0.0.1:{free.getsockname()[1]}"
    shared = {"deployment": "toy", "semantics": "metaworld"}
    motors = {"shape": [4], "dtype": "float32", "names": MOTORS, "semantics": "metaworld"}
    camera = {"shape": [128, 128, 3], "dtype": "uint8", "kind": "rgb", "semantics": "rgb"}
    settings = shared | {
        "model": {"repo_or_path": toy, "device": "cpu"},
        "zenoh": {"listen_endpoints": [endpoint]},
        "execution": {"supported_modes": [mode], "action_fps": 8, "rtc": {"execution_horizon": 4}},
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
            flags = [f"--inference.{key}={value}" for key, value in asked.items()]
            assert any(one["success"] for one in rollout(EASY, 2, *flags, *SLOW))
        finally:
            server.terminate()


def test_lerobot_eval_plays_a_batch_in_its_own_metaworld(toy):
    """Its camera is not the one that the toy knows, so no success is expected."""
    world = ["--env.type=metaworld", f"--env.task={EASY}", "--eval.max_episode_steps=10"]
    batch = ["--eval.n_episodes=2", "--eval.batch_size=2", "--eval.use_async_envs=false"]
    renames = '--rename_map={"observation.image": "observation.images.top"}'
    finish("eval", f"--policy.path={toy}", *world, *batch, renames, "--output_dir=result")
    assert json.loads(Path("result/eval_info.json").read_text())["overall"]["n_episodes"] == 2
