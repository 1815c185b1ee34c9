"""Runs `calib serve` with a robot beside it, and sends a signal while the policy computes.

session.py SIGNAL KEY ARGUMENT…: the robot asks four times for each of three prompts. The signal
comes in the last request, whose answer is printed.
"""

import os
import signal
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

import calib
from calib import CalibError
from calib.cli.main import main
from calib.policy.policy import Policy
from calib.serve import server


def _drive(port):
    from tests.serve.robots import Robot, image, request

    robot = Robot("openpi", port, KEY)
    for level in range(12):
        asked = request("openpi", level, [level / 12] * 8, f"task {level // 4}")
        actions = robot.infer(asked | {"observation/wrist_image": image(100)})
    print("The last answer:", actions.shape, flush=True)


@contextmanager
def _listening(service, bound, key, listening=server.listening):
    with listening(service, bound, key) as serving:
        Thread(target=_drive, args=[bound.getsockname()[1]], daemon=False).start()
        yield serving


def _recorded():
    with suppress(CalibError):  # Until the first step is written.
        return calib.open_dataset("seen").episodes
    return []


def _act_on(policy, observations, noises, act_on=Policy.act_on):
    if next(iter(observations[0].images.values())).max() == 11:
        while sum(episode.length for episode in _recorded()) < 11:
            time.sleep(0.01)
        os.kill(os.getpid(), int(SIGNAL))
        time.sleep(0.3)
    return act_on(policy, observations, noises)


if __name__ == "__main__":
    _, SIGNAL, KEY, *arguments = sys.argv
    sys.path.insert(0, str(Path(__file__).parents[2]))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job has it ignored.
    server.listening, Policy.act_on = _listening, _act_on
    main(["serve", "port=0", "record=seen", "allow_black_images=true", *arguments])
