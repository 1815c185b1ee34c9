"""Meta-World's arm as one of LeRobot's robots. It plays the episodes of `calib evaluate`."""

import json
import signal
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from lerobot.robots import Robot, RobotConfig

MOTORS = ("x.pos", "y.pos", "z.pos", "gripper.pos")


@RobotConfig.register_subclass("stand_in")
@dataclass(kw_only=True)
class StandInConfig(RobotConfig):
    task: str
    episodes: int
    log: Path
    # The length of the policy's chunks.
    chunk: int = 8


class StandIn(Robot):
    config_class, name = StandInConfig, "stand_in"
    is_connected, is_calibrated, supports_command_hold = False, True, True

    def __init__(self, config):
        super().__init__(config)
        self.config, self.outcomes = config, []

    @property
    def observation_features(self):
        return self.action_features | {"top": (128, 128, 3)}

    @property
    def action_features(self):
        return dict.fromkeys(MOTORS, float)

    def connect(self, calibrate=True):
        from calib.base import registry

        simulator = registry.build("simulator", {"plugin": "metaworld", "max_steps": 160})
        self.world, self.is_connected = simulator.open(self.config.task), True
        self.most_steps = simulator.options.max_steps
        self.set_the_scene()
        self.begin()

    def set_the_scene(self):
        self.world.reset(len(self.outcomes))
        self.seen = None

    def begin(self):
        self.steps = self.holds = self.to_ignore = 0
        # A policy in this process then draws `calib evaluate`'s noise.
        torch.manual_seed(len(self.outcomes))

    def get_observation(self):
        if self.seen is None:
            state = dict(zip(MOTORS, self.world.state().tolist(), strict=True))
            self.seen = state | {"top": self.world.image("top")}
        return dict(self.seen)

    def send_action(self, action):
        if self.to_ignore:
            self.to_ignore -= 1
            if not self.to_ignore and len(self.outcomes) < self.config.episodes:
                self.begin()
        elif len(self.outcomes) < self.config.episodes:
            success = self.world.step(np.float32([action[motor] for motor in MOTORS]))
            self.steps, self.seen = self.steps + 1, None
            if success or self.steps == self.most_steps:
                self.end(success)
        return action

    def end(self, success):
        outcome = {"seed": len(self.outcomes), "success": success, "steps": self.steps}
        self.outcomes.append(outcome | {"holds": self.holds})
        self.config.log.write_text(json.dumps(self.outcomes))
        self.set_the_scene()
        # LeRobot is not told that an episode has ended. So the arm rests for the rest of this chunk
        # and for two more, by when every planned action is for the new scene.
        self.to_ignore = -self.steps % self.config.chunk + 2 * self.config.chunk
        if len(self.outcomes) == self.config.episodes:
            signal.raise_signal(signal.SIGINT)  # as the operator's Ctrl-C

    def hold(self):
        """The simulation stands still while no action comes."""
        self.holds += 1

    def disconnect(self):
        self.world.close()
        self.is_connected = False

    def calibrate(self):
        pass

    def configure(self):
        pass
