"""Real-time chunking: a chunk goes on from the actions that the previous one still has."""

import numpy as np
import pytest

import calib
from calib.contracts.guidance import GuidedFlow
from tests.support import policies
from tests.support.observations import noise_for, observe


def act(policy, seed, overlap=None):
    seen = observe(policy, seed)
    return policy.act(seen.images, seen.state, seen.task, noise_for(policy, seed), overlap)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ("linear", [1, 1, 0.75, 0.5, 0.25, 0, 0]),
        ("exp", [1, 1, 0.48755, 0.18877, 0.04132, 0, 0]),
        ("ones", [1, 1, 1, 1, 1, 0, 0]),
        ("zeros", [1, 1, 0, 0, 0, 0, 0]),
    ],
)
def test_the_schedules(schedule, expected):
    weights = calib.Overlap(np.zeros((5, 2)), 2, schedule).weights(7)
    np.testing.assert_allclose(weights, expected, atol=1e-5)


def test_an_overlap_or_a_delay_longer_than_the_chunk_is_cut():
    assert calib.Overlap(np.zeros((10, 2))).weights(3).tolist() == [0.75, 0.5, 0.25]
    assert calib.Overlap(np.zeros((2, 2)), 9).weights(3).tolist() == [1, 1, 0]


@pytest.mark.parametrize(
    ("step", "most", "weight"), [(0, 10, 4), (0, 3, 3), (1, 10, 10 / 3), (2, 10, 2), (3, 3, 3)]
)
@pytest.mark.parametrize("direction", [-1, 1])
def test_a_step_adds_the_weighted_error_of_where_it_is_heading(step, most, weight, direction):
    flow = GuidedFlow(range(4), direction, target=5.0, weights=0.5, max_weight=most)
    heading = 1 + 2 * (1 - step / 4)
    found = flow.advance({"actions": 1.0}, {"velocity": 2.0 * direction}, step)["actions"]
    assert found == pytest.approx(1 + (2 + weight * 0.5 * (5 - heading)) / 4)


@pytest.mark.parametrize("steps", [1, 2])
@pytest.mark.parametrize("name", ["smolvla", "pi05", "groot", "eo1"])
def test_with_few_steps_the_delayed_actions_are_met_and_not_overshot(name, steps, tiny):
    policy = calib.load_policy(tiny(name), num_steps=steps)
    previous, plain = act(policy, 0)[1:], act(policy, 1)
    found = act(policy, 1, calib.Overlap(previous, delay=2))
    assert np.abs(plain[:2] - previous[:2]).max() > 0.1
    np.testing.assert_allclose(found[:2], previous[:2], atol=1e-4)
    np.testing.assert_array_equal(act(policy, 1, calib.Overlap(previous[:0])), plain)


@pytest.mark.parametrize("name", ["smolvla", "groot"])
def test_an_overlap_that_counts_for_nothing_leaves_the_flow_as_it_is(name, tiny):
    """GR00T's time rises from the noise to the actions, and the others' falls."""
    policy = calib.load_policy(tiny(name))
    ignored = calib.Overlap(act(policy, 0), schedule="zeros")
    np.testing.assert_array_equal(act(policy, 1, ignored), act(policy, 1))


def test_relative_actions_are_measured_from_the_new_state(copy):
    policies.set_step(path := copy("pi0"), "relative_actions_processor", enabled=True)
    policy = calib.load_policy(path)
    previous = act(policy, 0)
    found = act(policy, 1, calib.Overlap(previous, delay=4))
    np.testing.assert_allclose(found, previous, atol=1e-4)


def test_what_cannot_be_guided_is_refused(tiny):
    with pytest.raises(calib.CalibError, match="no flow to guide"):
        act(calib.load_policy(tiny("openvla_oft")), 0, calib.Overlap(np.zeros((2, 7))))
    policy = calib.load_policy(tiny("smolvla"))
    for actions, fields, message in [
        (np.zeros((2, 32)), {}, r"shape \[2, 32\]"),
        (np.full((2, 7), np.nan), {}, "NaN"),
        (np.zeros((2, 7)), {"delay": -1}, "delay is -1"),
        (np.zeros((2, 7)), {"schedule": "lineal"}, "Did you mean 'linear'"),
        (np.zeros((2, 7)), {"max_weight": 0}, "max_weight is 0"),
    ]:
        with pytest.raises(calib.CalibError, match=message):
            act(policy, 0, calib.Overlap(actions, **fields))
