"""A simulator whose outcomes a test can foretell, and which notes all that is done to it."""

import numpy as np

from calib.contracts.simulator import Environment, Simulator, SimulatorOptions

ROBOT = {"cameras": ("image", "wrist_image"), "state": 8, "action": 7}
"""The keys of `tiny` for a policy that fits the test datasets."""
SHADES = {"wrist": 200, "top": 40}


class CourseOptions(SimulatorOptions):
    episodes: int = 3
    max_steps: int = 10


class Course(Simulator):
    """`far` is done at step 6 by a first action value above the seed, and `near` by one below."""

    options: CourseOptions
    cameras = tuple(SHADES)
    state_width = action_width = 4

    def __init__(self, options):
        super().__init__(options)
        self.actions, self.now_open, self.most_open = {}, 0, 0

    def tasks(self):
        return {"far": "go <b>far</b>", "near": "stay near the start"}

    def open(self, task):
        self.now_open += 1
        self.most_open = max(self.most_open, self.now_open)
        return Lane(self, task)


class Lane(Environment):
    def __init__(self, course, task):
        self.course, self.task = course, task

    def reset(self, seed):
        self.seed = seed
        self.actions = self.course.actions[self.task, seed] = []

    def image(self, camera):
        return np.full((16, 24, 3), SHADES[camera] + 4 * len(self.actions), np.uint8)

    def state(self):
        return np.array([self.seed, len(self.actions), 0, 1], np.float32) / 10

    def step(self, action):
        self.actions.append(action)
        return len(self.actions) == 6 and (action[0] > self.seed) == (self.task == "far")

    def close(self):
        self.course.now_open -= 1
