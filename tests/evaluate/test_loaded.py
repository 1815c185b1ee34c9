"""A policy that was changed in Python, against its untouched checkpoint."""

import pytest
import torch

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.opening import open_policies
from calib.evaluate.settings import EvaluateSettings
from tests.evaluate.course import ROBOT, Course, CourseOptions
from tests.support.targets import model_at


def evaluate(policy, data, **keys):
    job = [f"dataset.path={data}", "sampler.frames_per_episode=1", "sampler.episodes=6"]
    return calib.evaluate_policy(*job, policy=policy, **keys)


def test_the_very_object_is_judged_against_its_checkpoint_as_it_was_loaded(tiny, data):
    policy = calib.load_policy(checkpoint := tiny(**ROBOT), num_steps=1)
    same = evaluate(policy, data)
    assert same.comparison.relative_action_error < 1e-5 and not same.warnings
    assert same.baseline.policy["dtype"] == "float32" and same.command == ""
    assert "as it stood in Python" in same.files["report"].read_text()

    with policy.network.action_out_proj.register_forward_hook(lambda _, x, y: y + 20):
        hooked = evaluate(policy, data)
    assert hooked.comparison.verdict == "worse" and hooked.baseline.score == same.baseline.score
    assert hooked.files["figures"] != same.files["figures"]
    policy.network.action_out_proj.bias.add_(20)
    changed = evaluate(policy, data, baseline=checkpoint)
    assert changed.policy.score.action_error == pytest.approx(
        hooked.policy.score.action_error, 1e-4
    )
    assert changed.baseline.policy["options"]["num_steps"] is None


def test_only_the_baselines_episodes_are_reused(tiny):
    policy, model = calib.load_policy(tiny()), model_at(tiny())

    def play(loaded, baseline):
        course = Course(CourseOptions(tasks=["far"], episodes=1))
        evaluation = ClosedLoop(course, model, baseline, Runtime(), loaded=loaded).run()
        return evaluation, course.actions["far", 0]

    first, _ = play(policy, model)
    assert len(first.filmed_episodes[0].films) == 2
    assert play(policy, None)[1], "the object plays again"
    assert not play(None, None)[1], "the checkpoint's episode is known from the baseline"


def test_whatever_would_set_the_two_apart_unseen_is_refused(tiny, tiny_openvla, data):
    policy = calib.load_policy(tiny(**ROBOT))
    for key in ({"dtype": "bfloat16"}, {"model": {"num_steps": 1}}):
        with pytest.raises(CalibError, match="Give it to load_policy"):
            evaluate(policy, data, **key)
    with pytest.raises(CalibError, match="as policy="):
        calib.evaluate_policy(model=policy)
    everywhere = torch.nn.modules.module.register_module_forward_hook(lambda *_: None)
    with everywhere, pytest.raises(CalibError, match="change the baseline too"):
        evaluate(policy, data)
    settings = EvaluateSettings(model=calib.load_policy(tiny_openvla).origin.model)
    with pytest.raises(CalibError, match="Give load_policy the center_crop="):
        open_policies(settings, {"center_crop": False}, is_loaded=True)


def test_a_held_policy_plays_under_the_users_own_autocast(tiny):
    policy, seen = calib.load_policy(tiny()), set()
    policy.network.action_out_proj.register_forward_hook(lambda _, x, y: seen.add(y.dtype))
    course = Course(CourseOptions(tasks=["far"], episodes=2))
    with torch.autocast("cpu", torch.bfloat16):
        ClosedLoop(course, model_at(tiny()), None, Runtime(batch_size=2), loaded=policy).run()
    assert seen == {torch.bfloat16}
