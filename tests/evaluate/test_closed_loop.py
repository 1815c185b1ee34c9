import json
import re
import shutil
import threading
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

import calib
from calib import CalibError
from calib.base.runtime import Runtime
from calib.contracts.conventions import CONVENTIONS
from calib.evaluate.closed_loop import ClosedLoop
from calib.evaluate.report import evaluation_report
from calib.policy.policy import Policy
from calib.policy.recognition import open_model
from calib.report.page import render_page
from tests.evaluate.course import SHADES, Course, CourseOptions, Lane
from tests.support import policies
from tests.support.targets import model_at


def evaluate(checkpoint, baseline=None, *, batch_size=4, seed=0, dtype="float32", run=None, **keys):
    """The evaluation, and the actions of each episode that was really played."""
    options = keys.pop("model", {})
    course = Course(CourseOptions.parse(keys))
    models = [path and model_at(path, **options) for path in (checkpoint, baseline)]
    loop = ClosedLoop(course, *models, Runtime("cpu", dtype, batch_size), seed)
    try:
        evaluation = loop.run(**run or {})
    finally:
        assert course.now_open == 0 and course.most_open <= batch_size
    return evaluation, {start: np.array(done) for start, done in course.actions.items() if done}


def by_hand(checkpoint, cameras, per_chunk, noise_seed):
    """The actions of `near` on seed 1, one call of `act` at a time."""
    policy = calib.load_policy(checkpoint)
    lane = Course(CourseOptions()).open("near")
    lane.reset(1)
    generator = torch.Generator().manual_seed(noise_seed)
    while len(lane.actions) < 5:
        noise = torch.randn(policy.processor.noise_shape, generator=generator).numpy()
        images = {name: lane.image(camera) for name, camera in cameras.items()}
        chunk = policy.act(images, lane.state(), "stay near the start", noise)
        lane.actions += list(chunk[:per_chunk])
    return lane.actions[:5]


@pytest.mark.parametrize(
    ("keys", "cameras", "per_chunk", "noise_seed"),
    [
        ({}, {"top": "top", "wrist": "wrist"}, 4, 1),
        ({"actions_per_chunk": 2, "seed": 1000}, {"top": "top", "wrist": "wrist"}, 2, 1001),
        ({"cameras": {"top": "wrist", "wrist": "top"}}, {"top": "wrist", "wrist": "top"}, 4, 1),
    ],
)
def test_an_episode_in_a_batch_is_the_one_played_by_hand(
    two_cameras, keys, cameras, per_chunk, noise_seed
):
    assert list(SHADES) == ["wrist", "top"]  # Not the policy's order.
    evaluation, played = evaluate(two_cameras, max_steps=5, **keys)
    expected = by_hand(two_cameras, cameras, per_chunk, noise_seed)
    np.testing.assert_allclose(played["near", 1], expected, atol=1e-4)
    assert evaluation.protocol["actions_per_chunk"] == per_chunk
    assert list(evaluation.protocol["cameras"].values()) == list(cameras.values())


def test_batches_and_neighbours_change_no_action_and_blank_images_do(two_cameras):
    _, together = evaluate(two_cameras)
    _, alone = evaluate(two_cameras, batch_size=1, first_seed=1, run={"reuse": False})
    for start in alone.keys() & together.keys():
        np.testing.assert_allclose(alone[start], together[start], atol=1e-4)
    assert len(alone.keys() & together.keys()) == 4
    _, blank = evaluate(two_cameras, blank_images=True)
    assert np.abs(blank["far", 0][0] - together["far", 0][0]).max() > 1e-3


def test_pictures_are_drawn_here_while_the_policy_answers_for_other_episodes(constant, monkeypatch):
    is_acting, was_drawn, drawn_in = threading.Event(), threading.Event(), set()
    act_on, image = Policy.act_on, Lane.image

    def acting_until_a_picture_comes(policy, *arguments):
        if threading.current_thread() is not threading.main_thread():
            is_acting.set()
            assert was_drawn.wait(60)
        return act_on(policy, *arguments)

    def drawing(lane, camera):
        drawn_in.add(threading.current_thread())
        if lane.seed == 1:  # It is in the second half, and the first has been handed over.
            assert is_acting.wait(60)
            was_drawn.set()
        return image(lane, camera)

    monkeypatch.setattr(Policy, "act_on", acting_until_a_picture_comes)
    monkeypatch.setattr(Lane, "image", drawing)
    evaluation, _ = evaluate(constant(1.5), batch_size=2)
    assert evaluation.success_rate == 0.5 and drawn_in == {threading.main_thread()}


def test_ctrl_c_does_not_wait_for_the_batch_that_is_next_in_line(constant, monkeypatch):
    asked, closed, close = [], threading.Event(), Lane.close

    class Interrupted(ThreadPoolExecutor):
        def submit(self, *work):
            closed.clear()  # Each batch lasts until an environment is closed.
            asked.append(super().submit(closed.wait, 60))
            if len(asked) == 2:
                raise KeyboardInterrupt
            return asked[-1]

    monkeypatch.setattr(Lane, "close", lambda lane: (close(lane), closed.set()))
    monkeypatch.setattr("calib.evaluate.evaluated_policy.ThreadPoolExecutor", Interrupted)
    with pytest.raises(KeyboardInterrupt):
        evaluate(constant(1.5), batch_size=2)
    assert asked[1].cancelled()


def test_environments_that_are_equal_are_each_closed_once(constant, monkeypatch):
    closed, close = [], Lane.close
    monkeypatch.setattr(Lane, "__eq__", lambda lane, other: lane.task == other.task, raising=False)
    monkeypatch.setattr(Lane, "close", lambda lane: (closed.append(lane), close(lane)))

    def interrupt(figures):
        if figures["progress/policy_episodes"] == 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(Lane, "step", lambda lane, _: lane.seed > 0)  # The first one ends last.
    with pytest.raises(KeyboardInterrupt):
        evaluate(constant(1.5), run={"report": interrupt})
    assert len({id(lane) for lane in closed}) == len(closed)


def test_success_ends_an_episode_inside_a_chunk_and_the_limit_ends_the_rest(constant):
    evaluation, played = evaluate(constant(1.5))
    outcomes = evaluation.policy.score.outcomes
    assert [o.success for o in outcomes] == [True, True, False, False, False, True]
    assert [len(played[o.task, o.seed]) for o in outcomes] == [6, 6, 10, 10, 10, 6]
    assert [o.steps for o in outcomes] == [6, 6, 10, 10, 10, 6]
    assert (evaluation.success_rate, evaluation.episodes) == (0.5, 6)
    assert evaluation.tasks["far"].success_rate == pytest.approx(2 / 3)


def test_a_baseline_gives_episodes_lost_and_gained_and_films_that_stay_in_step(constant):
    evaluation, _ = evaluate(constant(0.5), constant(2.5), episodes=5)
    change = evaluation.comparison
    assert [(c.lost, c.gained) for c in change.tasks.values()] == [(2, 0), (0, 2)]
    assert (change.lost, change.gained, change.verdict) == (2, 2, "too_few_episodes")
    endings = [tuple(outcome.success for outcome, _ in s.films) for s in evaluation.filmed_episodes]
    assert endings == [(False, True)] * 2 + [(False, False)] * 3 + [(True, False)] * 2 + [
        (True,) * 2
    ]
    for _, film in evaluation.filmed_episodes[0].films:
        image = Image.open(BytesIO(b64decode(film.partition(",")[2])))
        durations = [
            (frame.load(), frame.info["duration"])[1] for frame in ImageSequence.Iterator(image)
        ]
        assert len(durations) > 2 and sum(durations) == 5000
    page = render_page(evaluation_report(evaluation))
    assert re.findall(r'"rate policy"><b style="width: (.*?)%', page) == ["20.0", "80.0", "50.0"]
    assert page.count("data:image/webp") == 16 and "Too few episodes to tell" in page
    assert "<b>far</b>" not in page and "go &lt;b&gt;far" in page


def test_an_interrupted_run_continues_and_a_baseline_is_played_once(constant):
    def interrupt(figures):
        if figures["progress/policy_episodes"] == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(constant(1.5), run={"report": interrupt})
    resumed, played = evaluate(constant(1.5))
    assert len(played) == 4 and len(resumed.filmed_episodes) == 6
    assert evaluate(constant(1.5), episodes=4)[1].keys() == {("far", 3), ("near", 3)}
    again, played = evaluate(constant(1.5), run={"reuse": False})
    assert len(played) == 6 and again.policy.score == resumed.policy.score
    evaluate(constant(0.5))
    compared, played = evaluate(constant(0.5), constant(1.5))
    assert not played and compared.baseline.score == resumed.policy.score


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"max_steps": 9},
        {"actions_per_chunk": 3},
        {"blank_images": True},
        {"cameras": {"top": "wrist"}},
        {"instructions": {"far": "go on"}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_no_episode_is_reused_under_other_settings(constant, change):
    evaluate(constant(1.5), tasks="far", episodes=1)
    assert evaluate(constant(1.5), tasks="far", episodes=1, **change)[1]


def test_no_episode_is_reused_after_one_byte_of_a_large_checkpoint_changed(constant, monkeypatch):
    monkeypatch.setattr("calib.files.fingerprints.WHOLE_BYTES", 0)
    monkeypatch.setattr("calib.files.fingerprints._SAMPLE_BYTES", 2)
    folder = shutil.copytree(constant(1.5), Path("copy"))
    evaluate(constant(1.5), episodes=1)
    assert not evaluate(folder, episodes=1)[1]
    with (folder / "model.safetensors").open("r+b") as file:
        file.seek(-8, 2)
        byte = file.read(1)[0]
        file.seek(-8, 2)
        file.write(bytes([byte ^ 1]))
    assert len(evaluate(folder, episodes=1)[1]) == 2


@pytest.mark.parametrize(
    ("policy", "keys", "message"),
    [
        ({"cameras": ("front",)}, {}, r"cameras are wrist, top.*simulator.cameras=\{front:"),
        ({}, {"cameras": {"tpo": "top"}}, "'tpo', but the policy has no such camera"),
        ({}, {"cameras": {"top": "side"}}, "'side', but the simulator has no such camera"),
        ({"state": 6}, {}, "state has 6 values, and the simulator's has 4"),
        ({"action": 7}, {}, "action has 7 values, and the simulator's has 4"),
        ({}, {"actions_per_chunk": 5}, "predicts only 4 at a time"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(tiny, policy, keys, message):
    with pytest.raises(CalibError, match=message):
        evaluate(tiny(**policy), **keys)


def test_a_camera_goes_by_the_name_that_the_checkpoint_renames(tiny):
    folder = shutil.copytree(tiny(cameras=("camera1", "camera2")), Path("copy"))
    pipeline = json.loads((folder / "policy_preprocessor.json").read_text())
    renames = {"observation.images.top": "observation.images.camera1"}
    pipeline["steps"][0]["config"]["rename_map"] = renames
    (folder / "policy_preprocessor.json").write_text(json.dumps(pipeline))
    for cameras, used in ((None, "top"), ({"camera1": "wrist"}, "wrist")):
        evaluation, _ = evaluate(folder, episodes=1, cameras=cameras)
        assert evaluation.protocol["cameras"] == {"observation.images.top": used}


def test_the_gripper_is_converted_for_a_simulator_with_a_convention(tiny_openvla, monkeypatch):
    monkeypatch.setattr(Course, "state_width", 8)
    monkeypatch.setattr(Course, "action_width", 7)
    monkeypatch.setattr(Lane, "state", lambda self: np.zeros(8))
    cameras = dict(zip(calib.load_policy(tiny_openvla).cameras, ("top", "wrist"), strict=False))
    keys = {"tasks": "far", "episodes": 1, "max_steps": 4, "cameras": cameras}
    own = evaluate(tiny_openvla, **keys)[1]["far", 0]
    monkeypatch.setattr(Course, "convention", CONVENTIONS["libero"])
    sent = evaluate(tiny_openvla, **keys)[1]["far", 0]
    np.testing.assert_array_equal(sent[:, :6], own[:, :6])
    np.testing.assert_array_equal(sent[:, 6], np.where(own[:, 6] > 0.5, -1, 1))


def test_a_baseline_must_execute_as_many_actions_of_a_chunk(tiny):
    with pytest.raises(CalibError, match=r"Set simulator\.actions_per_chunk=3"):
        evaluate(tiny(), tiny(chunk=3))


def test_a_model_that_gives_no_actions_is_refused(tiny_smolvlm):
    with pytest.raises(CalibError, match="only actions can be evaluated"):
        evaluate(tiny_smolvlm)


def test_two_folders_of_one_repository_share_no_episodes(constant, tmp_path, hub_here):
    for name, value in (("early", 0.5), ("late", 2.5)):
        shutil.copytree(constant(value), tmp_path / "run" / name)
    hub_here.repositories["lab/run"] = tmp_path / "run"
    models = [
        open_model({"plugin": "auto", "checkpoint": f"lab/run/{n}"}) for n in ("early", "late")
    ]
    early, late = ClosedLoop(Course(CourseOptions()), *models, Runtime()).policies
    assert early.identity != late.identity  # Which is all that the cache knows of a policy.


def test_a_camera_that_it_was_trained_with_is_missed_before_any_weight_is_loaded(tiny):
    folder = shutil.copytree(tiny(cameras=("camera1", "camera2", "camera3")), Path("copy"))
    policies.rename_cameras(folder, top="camera1", side="camera2")
    with pytest.raises(CalibError, match=r"takes observation.images.side, .*cameras=\{side:"):
        evaluate(folder)


def test_another_number_of_steps_shares_no_episodes(tiny):
    config = {"plugin": "auto", "checkpoint": str(tiny())}
    models = [open_model(config | {"num_steps": steps}) for steps in (1, 2)]
    one, two = ClosedLoop(Course(CourseOptions()), *models, Runtime()).policies
    assert one.identity != two.identity
