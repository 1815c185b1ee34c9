"""A mean must not hide a broken gripper, dimension or task."""

import numpy as np
import pytest

from calib.evaluate.deviation import PredictedActions, compare_deviation
from calib.evaluate.success import Outcome, compare_success, count_success

NAMES = ["x", "y", "z", "roll", "pitch", "yaw", "gripper"]
STEPS = 40


def compare(change, episodes=60, tasks=10, grippers=(6,), error=0.1):
    """`change` turns the baseline's actions into the policy's."""
    random = np.random.default_rng(0)
    episode = np.repeat(np.arange(episodes), STEPS)
    task = np.array([f"task {number % tasks}" for number in episode], object)
    recorded = random.normal(size=(len(episode), 7))
    theirs = recorded + error * random.normal(size=recorded.shape)
    recorded[:, 5] = theirs[:, 5] = 0  # This robot never turns about its vertical axis.
    ours = theirs + 0.003 * random.normal(size=recorded.shape) * [1, 1, 1, 1, 1, 1e-5, 1]
    change(ours, recorded, task)
    rest = (recorded, task, episode, np.arange(len(episode)), NAMES, grippers)
    return compare_deviation(PredictedActions(ours, *rest), PredictedActions(theirs, *rest), 0.05)


@pytest.mark.parametrize("tasks", [1, 10, 60])
def test_rounding_errors_are_no_worse(tasks):
    change = compare(lambda *_: None, episodes=60, tasks=tasks)
    assert (change.verdict, change.causes) == ("no_worse", [])


@pytest.mark.parametrize("grippers", [(6,), ()])
def test_a_broken_gripper_is_worse_even_if_the_motion_is_better(grippers):
    def change(ours, recorded, task):
        ours[:, :5] = recorded[:, :5]
        ours[:, 6] += 0.3

    change = compare(change, grippers=grippers)
    assert change.difference < 0 and (change.verdict, change.causes) == ("worse", ["gripper"])
    assert change.summary.startswith("Further from the recorded actions than the baseline in grip")


@pytest.mark.parametrize(("tasks", "verdict"), [(10, "worse"), (60, "too_few_episodes")])
def test_one_task_with_a_bias_is_named(tasks, verdict):
    def change(ours, recorded, task):
        ours[task == "task 3", :5] += 0.15

    change = compare(change, tasks=tasks)
    assert change.interval[1] < 0.05  # The median over all episodes shows nothing.
    assert change.verdict == verdict and change.causes[0] == "the task 'task 3'"


def test_actions_that_are_as_far_from_the_recordings_but_on_the_other_side_are_different():
    def change(ours, recorded, task):
        ours[:, 6] = 2 * recorded[:, 6] - ours[:, 6]

    change = compare(change, error=1)
    assert (change.verdict, change.causes[0]) == ("different", "gripper")
    assert "No more than" not in change.summary


def played(lost_in_first, episodes, tasks=20):
    """Elsewhere the policy gains as many episodes as it loses in its first task."""
    starts = [(task, seed) for task in range(tasks) for seed in range(episodes)]
    lost = {(0, seed) for seed in range(lost_in_first)}
    gained = {(task, 0) for task in range(1, 1 + lost_in_first)}
    ours, theirs = (
        count_success([Outcome(f"t{t}", seed, (t, seed) not in failed, 1) for t, seed in starts])
        for failed in (lost, gained)
    )
    return compare_success(ours, theirs, 0.05)


@pytest.mark.parametrize(
    ("lost", "episodes", "tasks", "verdict", "causes"),
    [
        (10, 10, 50, "too_few_episodes", ["t0"]),
        (15, 20, 20, "worse", ["t0"]),
        (4, 4, 90, "too_few_episodes", ["t0"]),
        (2, 20, 20, "no_worse", []),
    ],
)
def test_gains_elsewhere_do_not_hide_a_broken_task(lost, episodes, tasks, verdict, causes):
    change = played(lost, episodes, tasks)
    assert change.difference == 0 and change.interval[0] > -0.05
    assert (change.verdict, change.causes) == (verdict, causes)
    assert (f"t0 ({lost} lost of {episodes})" in change.summary) == bool(causes)
