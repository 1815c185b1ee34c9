"""A toy world for trying the simulator contract: steer a white dot onto a coloured one."""

import numpy as np

from calib.plugin import Environment, Simulator, SimulatorOptions

COLOURS = {"red": (255, 60, 60), "blue": (60, 120, 255)}


class ReachOptions(SimulatorOptions):
    image_size: int = 64
    tolerance: float = 0.15


class Reach(Simulator):
    options: ReachOptions
    cameras = ("top",)
    state_width = action_width = 2

    def tasks(self):
        return {colour: f"Go to the {colour} dot" for colour in COLOURS}

    def open(self, task):
        return Board(task, self.options)


class Board(Environment):
    """A square from -1 to 1. The state is the hand's place, and an action its velocity."""

    def __init__(self, goal, options):
        self.goal, self.options = goal, options

    def reset(self, seed):
        random = np.random.default_rng(seed)
        self.dots = {colour: random.uniform(-0.8, 0.8, 2) for colour in COLOURS}
        self.hand = np.zeros(2)

    def image(self, camera):
        axis = np.linspace(-1, 1, self.options.image_size)
        x, y = np.meshgrid(axis, -axis)
        image = np.full((*x.shape, 3), 30, np.uint8)
        for colour, (across, up) in self.dots.items():
            image[np.hypot(x - across, y - up) < self.options.tolerance] = COLOURS[colour]
        image[np.hypot(x - self.hand[0], y - self.hand[1]) < 0.08] = 255
        return image

    def state(self):
        return self.hand.astype(np.float32)

    def step(self, action):
        self.hand = np.clip(self.hand + 0.1 * np.clip(action, -1, 1), -1, 1)
        return np.linalg.norm(self.hand - self.dots[self.goal]) < self.options.tolerance
