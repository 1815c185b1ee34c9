import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

import calib
from calib import CalibError
from calib.policy.policy import Policy
from tests.evaluate.course import ROBOT
from tests.support import datasets

EPISODES = datasets.episodes()
EVERYTHING = ("sampler.episodes=-1", "sampler.frames_per_episode=-1")


def evaluate(checkpoint, data, *overrides, **keys):
    paths = [f"model.checkpoint={checkpoint}", f"dataset.path={data}"]
    return calib.evaluate_policy(*paths, "dtype=float32", *overrides, **keys)


def errors_of_always(value, episodes):
    """Each frame's chunk of four ends with its episode."""
    chunks = [episode["action"][step : step + 4] for episode in episodes for step in range(12)]
    return np.abs(np.concatenate(chunks) - value).mean(axis=0)


@pytest.mark.parametrize("gripper", ["dataset.convention=libero", "grippers=6"])
def test_errors_by_task_and_dimension_with_the_gripper_apart(tiny, data, gripper):
    evaluation = evaluate(tiny(**ROBOT, always=0.25), data, *EVERYTHING, gripper)
    found = json.loads(evaluation.files["figures"].read_text())
    assert (found["success_rate"], found["episodes"], found["frames"]) == (None, 6, 72)
    for figures, episodes in (
        (found, EPISODES),
        (found["tasks"]["open the drawer"], EPISODES[::3]),
    ):
        expected = errors_of_always(0.25, episodes)
        assert figures["by_dimension"] == pytest.approx(expected, abs=1e-5)
        assert figures["action_error"] == pytest.approx(expected[:6].mean(), abs=1e-5)
        assert figures["gripper_error"] == pytest.approx(expected[6], abs=1e-5)
    assert [dimension["gripper"] for dimension in found["dimensions"]] == [False] * 6 + [True]
    assert "Error by dimension" in evaluation.files["report"].read_text()


def test_a_baseline_gives_a_verdict_when_there_are_enough_episodes(tiny, data):
    job = (tiny(**ROBOT, always=1.5), data, "sampler.frames_per_episode=4")
    change = evaluate(*job, baseline=tiny(**ROBOT, always=0.25)).comparison
    assert (change.verdict, change.lost, change.gained) == ("worse", 6, 0)
    assert change.relative_action_error == pytest.approx(1.25 / 0.25)
    few = evaluate(*job, "sampler.episodes=5", baseline=tiny(**ROBOT, always=0.25)).comparison
    assert (few.verdict, few.interval) == ("too_few_episodes", None)


def test_both_get_the_same_noise_whatever_the_batch_and_answers_are_kept(tiny, data, monkeypatch):
    job = (tiny(**ROBOT), data, "sampler.frames_per_episode=2")
    first = evaluate(*job, baseline=tiny(**ROBOT), reuse=False)
    assert (first.comparison.relative_action_error, first.comparison.verdict) == (0, "no_worse")
    error = first.policy.score.action_error
    assert evaluate(*job, batch_size=1, reuse=False).policy.score.action_error == pytest.approx(
        error
    )

    batches, act_on = [], Policy.act_on
    monkeypatch.setattr(Policy, "act_on", lambda *a: batches.append(len(a[1])) or act_on(*a))
    assert evaluate(*job).policy.score.action_error == pytest.approx(error)
    assert set(batches) == {1}  # Only the latency is measured again.
    assert evaluate(*job, seed=1).policy.score.action_error != pytest.approx(error)
    assert max(batches) == 10


def test_a_dataset_whose_instructions_were_reworded_gets_no_old_answers(tiny, data, tmp_path):
    reworded = datasets.episodes(task="wait")
    other = datasets.lerobot(tmp_path / data.name, reworded, image_mode="RGB")
    before, after = (evaluate(tiny(**ROBOT), one, *EVERYTHING) for one in (data, other))
    assert after.policy.score.action_error != pytest.approx(before.policy.score.action_error)


def test_mistakes_are_named(tiny, data):
    with pytest.raises(CalibError, match="dimensions 0 to 6"):
        evaluate(tiny(**ROBOT), data, grippers=[7])
    with pytest.raises(CalibError, match="4 actions of 7 values and the baseline 3 of 7"):
        evaluate(tiny(**ROBOT), data, baseline=tiny(**ROBOT, chunk=3))


@pytest.mark.parametrize("grippers", [[6], None])
def test_a_broken_gripper_is_worse_whether_or_not_it_is_named(tiny, data, grippers):
    broken = shutil.copytree(tiny(**ROBOT), Path("broken"))
    weights = load_file(broken / "model.safetensors")
    weights["model.action_out_proj.bias"][6] += 20
    save_file(weights, broken / "model.safetensors")
    job = (broken, data, "sampler.frames_per_episode=1")
    assert evaluate(*job, baseline=tiny(**ROBOT), grippers=grippers).comparison.verdict == "worse"


def test_a_trained_camera_that_the_dataset_lacks_must_be_named_as_absent(tiny, data):
    job = (tiny(**ROBOT | {"cameras": (*ROBOT["cameras"], "side")}), data, "sampler.frames=1")
    with pytest.raises(CalibError, match=r"model.absent_cameras=\[side\]"):
        evaluate(*job)
    assert len(evaluate(*job, "model.absent_cameras=[side]").protocol["cameras"]) == 2
