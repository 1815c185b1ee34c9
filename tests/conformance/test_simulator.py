"""Meta-World and the trained policy, against what LeRobot saw and achieved."""

from contextlib import closing
from itertools import cycle

import numpy as np
import torch
from PIL import Image

import calib
from calib.base import registry
from calib.cli.composition import compose_request
from calib.plugins.models.smolvla import network
from calib.plugins.simulators.rendering import Renderer
from tests.conformance.reference import REFERENCE, assert_close, read

FIRST_FRAMES = REFERENCE / "policy/first_frames"


def test_the_defaults_give_the_first_frames():
    config = compose_request("evaluate", ["simulator=metaworld"]).config
    simulator = registry.build("simulator", config["simulator"])
    for case in read(FIRST_FRAMES / "states.json"):
        with closing(simulator.open(case["name"])) as environment:
            environment.reset(case["seed"])
            expected = np.asarray(Image.open(FIRST_FRAMES / f"{case['name']}.png"), int)
            # Equal with the reference's OSMesa. Another seed's scene is off by about 1 or more.
            assert np.abs(environment.image("top") - expected).mean() < 0.1
            assert_close(environment.state(), case["state"], 1e-6)
            for _ in range(10):
                environment.step(np.array([0.5, 0.5, -0.5, 1], np.float32))
            assert_close(environment.state(), case["state_after_10_steps"], 1e-6)


def successes(checkpoint, *overrides):
    job = ["simulator=metaworld", f"model.checkpoint={checkpoint}", *overrides]
    evaluation = calib.evaluate_policy(*job)
    assert evaluation.episodes == 40 and not evaluation.warnings
    return evaluation.policy.score.successes


def test_the_trained_policy_succeeds_as_often_as_in_lerobot(trained_policy):
    assert abs(successes(trained_policy) - 27) <= 3


def test_it_seldom_succeeds_with_a_blank_image(trained_policy, monkeypatch):
    compute, known = network.embed_smol_images, {}

    def once_for_each_image(self, pixels):
        """The tower is most of the cost, and would see the same picture 750 times."""
        keys = [image.numpy().tobytes() for image in pixels]
        for key, image in zip(keys, pixels, strict=True):
            if key not in known:
                known[key] = compute(self, image[None])
        return torch.cat([known[key] for key in keys])

    # The policy must see none of the pictures, so any that differ will do, and these cost nothing.
    pictures = (np.full((128, 128, 3), level, np.uint8) for level in cycle(range(256)))
    monkeypatch.setattr(Renderer, "paint", lambda *_: next(pictures))
    monkeypatch.setattr(network, "embed_smol_images", once_for_each_image)
    assert successes(trained_policy, "simulator.blank_images=true") < 10
    assert len(known) == 2  # The blank picture, and the one that tells evaluate's cache the policy.
