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
    # An ended episode idles to a multiple of this, so that the next one starts with a new chunk.
    chunk: int = 8


class StandIn(Robot):
    config_class, name = StandInConfig, "stand_in"
    is_connected, is_calibrated, supports_command_hold = False, True, True

    def __init__(self, config):
        super().__init__(config)
        self.config, self.outcomes, self.holds = config, [], 0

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
        self.begin()

    def begin(self):
        seed, self.actions, self.ended, self.seen = len(self.outcomes), [], False, None
        self.world.reset(seed)
        torch.manual_seed(seed)  # A policy in this process then draws `calib evaluate`'s noise.

    def get_observation(self):
        if self.seen is None:
            state = dict(zip(MOTORS, self.world.state().tolist(), strict=True))
            self.seen = state | {"top": self.world.image("top")}
        return dict(self.seen)

    def send_action(self, action):
        self.actions.append([action[motor] for motor in MOTORS])
        if not self.ended:
            success, self.seen = self.world.step(np.float32(self.actions[-1])), None
            if success or len(self.actions) == self.most_steps:
                self.end(success)
        is_last = len(self.outcomes) == self.config.episodes
        if self.ended and not is_last and len(self.actions) % self.config.chunk == 0:
            self.begin()
        return action

    def end(self, success):
        outcome = {"seed": len(self.outcomes), "success": success, "steps": len(self.actions)}
        self.outcomes.append(outcome | {"holds": self.holds})
        self.ended, self.holds = True, 0
        self.config.log.write_text(json.dumps(self.outcomes))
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
