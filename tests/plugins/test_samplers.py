from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import calib
from calib import CalibError
from calib.base import notices
from calib.contracts.episodes import Signals
from tests.support import datasets
from tests.support.pools import SAMPLERS, episode_lists, plan, pool, seeds

RELEASED_PICKS = [
    ({"plugin": "uniform", "frames": 6}, [(0, 4), (3, 12), (6, 11), (9, 1), (11, 6), (13, 7)]),
    (
        {"plugin": "stratified", "episodes": 2, "frames_per_episode": 4, "part": "calibration"},
        [(7, 0), (7, 6), (7, 13), (7, 19), (8, 0), (8, 7), (8, 13), (8, 20)],
    ),
    (
        {"plugin": "keyframe", "episodes": 2, "part": "holdout"},
        [(2, 0), (2, 9), (2, 14), (3, 0), (3, 9), (3, 15)],
    ),
    (
        {"plugin": "window", "episodes": 3, "frames_per_episode": 2},
        [(6, 0), (6, 18), (7, 0), (7, 19), (11, 0), (11, 23)],
    ),
]


@pytest.mark.parametrize("config", SAMPLERS)
@given(episodes=episode_lists, seed=seeds)
def test_repeatable_distinct_and_within_bounds(config, episodes, seed):
    picks = plan(config, pool(episodes), seed)
    assert picks and picks == plan(config, pool(episodes), seed)
    assert len({(pick.episode, pick.steps) for pick in picks}) == len(picks)
    for pick in picks:
        length = episodes[pick.episode][1]
        assert 0 <= pick.step < length - 7 and pick.steps[-1] < length
        assert pick.target_step is None or pick.step < pick.target_step < length


@pytest.mark.parametrize("config", [config for config in SAMPLERS if config["plugin"] != "uniform"])
@given(episodes=episode_lists, seed=seeds, count=st.integers(1, 70))
def test_balanced_for_any_count(config, episodes, seed, count):
    chosen = {pick.episode for pick in plan(config, pool(episodes), seed, episodes=count)}
    taken, available = (
        Counter(episodes[e][0] for e in chosen),
        Counter(task for task, _ in episodes),
    )
    assert len(chosen) == min(count, len(episodes))
    assert all(taken[task] >= min(max(taken.values()) - 1, available[task]) for task in available)


@pytest.mark.parametrize("config", SAMPLERS)
@given(episodes=episode_lists, first=seeds, second=seeds, split_seed=seeds)
def test_calibration_and_holdout_never_share_an_episode(
    config, episodes, first, second, split_seed
):
    parts = [
        {
            pick.episode
            for pick in plan(config, pool(episodes, tail), seed, part=part, split_seed=split_seed)
        }
        for part, seed, tail in (("calibration", first, 7), ("holdout", second, 0))
    ]
    assert all(parts) and not parts[0] & parts[1]


def test_the_split_seed_alone_chooses_the_holdout():
    def held(seed, split_seed):
        keys = {"part": "holdout", "split_seed": split_seed, "episodes": -1}
        return {pick.episode for pick in plan(SAMPLERS[0], pool([(0, 20)] * 40), seed, **keys)}

    assert held(1, 0) == held(2, 0) != held(1, 1)


def test_the_holdout_is_a_fifth_of_each_task_with_rare_tasks_pooled():
    episodes = [(0, 20)] * 20 + [(1, 20)] * 10 + [(task, 20) for task in range(2, 12)]
    picks = plan(SAMPLERS[0], pool(episodes), part="holdout", episodes=-1, frames_per_episode=1)
    assert Counter(min(episodes[pick.episode][0], 2) for pick in picks) == {0: 4, 1: 2, 2: 2}


@given(episodes=episode_lists, seed=seeds, frames=st.integers(2, 200))
def test_uniform_is_even_over_the_whole_dataset(episodes, seed, frames):
    starts = np.cumsum([0] + [length - 7 for _, length in episodes])
    assume(frames <= starts[-1])
    positions = [
        starts[p.episode] + p.step
        for p in plan({"plugin": "uniform"}, pool(episodes), seed, frames=frames)
    ]
    assert len(positions) == frames and np.ptp(np.diff(positions)) <= 1


def test_shortfalls_are_warned_of():
    with notices.recording() as warnings:
        plan(SAMPLERS[0], pool([(0, 20)] + [(1, 20)] * 9), episodes=6)
        plan(SAMPLERS[0], pool([(0, 20)]), episodes=6)
    assert "'task 0'" in warnings[0] and "all are used" in warnings[1]


def test_a_small_holdout_is_no_cause_for_a_warning():
    forty = pool([(task % 4, 20) for task in range(40)])
    with notices.recording() as warnings:
        assert len(plan(SAMPLERS[0], forty, part="holdout", episodes=32, frames_per_episode=1)) == 8
        assert warnings == []
        plan(SAMPLERS[0], forty, part="calibration", episodes=33)
    assert warnings == [
        "33 episodes were asked of pool; its calibration part has 32 to choose from, "
        "so all are used."
    ]


@pytest.mark.parametrize(("config", "released"), RELEASED_PICKS)
def test_the_older_keys_give_the_released_picks(config, released):
    picks = plan(config, pool([(n % 3, 20 + n) for n in range(15)], needs_instruction=True), 42)
    assert [(pick.episode, pick.step) for pick in picks] == released


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"plugin": "window", "length": 30}, "spans 30 steps.*longest episode of pool has 12"),
        ({"plugin": "keyframe", "method": "random"}, "needs 20 steps"),
        ({"plugin": "stratified", "part": "holdout"}, "leaves no usable episode"),
    ],
)
def test_settings_that_give_no_picks_say_why(config, reason):
    with pytest.raises(CalibError, match=reason):
        plan(config, pool([(0, 12)]))


def test_a_keyframe_past_the_last_usable_step_moves_there():
    exact, moved = (plan(SAMPLERS[3], pool([(0, 30)], uses_targets=flag)) for flag in (True, False))
    assert exact[-1].step == 27 and moved[-1].step == 22


@pytest.mark.parametrize("seed", range(8))
def test_noise_neither_invents_nor_hides_a_grasp(seed):
    noise = np.random.default_rng(seed).normal(0, 0.1, (60, 1))

    def keyframes(command):
        signals = Signals(np.arange(60), [], action=np.clip(command + noise, -1, 1))
        data = replace(pool([(0, 60)], tail=0), signals=lambda _: signals)
        return [pick.target_step for pick in plan(SAMPLERS[3], data, frames=-1)]

    assert keyframes(-1) == keyframes(0.3) == [59]
    assert keyframes(np.where(np.arange(60) < 25, -0.5, 0.5)[:, None]) == [25, 59]


def test_replay_repeats_the_picks_for_another_model_and_refuses_changed_data(
    collect, collect_smolvlm, tmp_path
):
    data = datasets.episodes()
    path = datasets.rlds(tmp_path / "data", data)
    first = collect(
        f"dataset.path={path}", "sampler=keyframe", "sampler.episodes=4", "targets_only=true"
    )
    replay = ["sampler=replay", f"sampler.source={first.path}", "targets_only=true"]
    assert collect_smolvlm(path, *replay).frames.drop("seq_len") == first.frames.drop("seq_len")
    late = collect_smolvlm(path, "targets_only=true")
    with pytest.raises(CalibError, match="cannot use step 5"):
        collect(f"dataset.path={path}", "sampler=replay", f"sampler.source={late.path}")
    data[5]["action"][0, 0] += 0.1
    with pytest.raises(CalibError, match="dataset has changed"):
        collect_smolvlm(datasets.rlds(path, data), *replay)


def test_derived_keyframes_find_the_grasp_and_the_release():
    samples = calib.collect(
        "model=video_clip", "sampler=keyframe", "sampler.episodes=1", "targets_only=true"
    )
    dataset = calib.open_dataset(samples.provenance["datasets"][0]["location"])
    action = dataset.signals(samples.frames["episode"][0].as_py()).action
    targets = samples.frames["target_step"].to_pylist()
    assert set(np.flatnonzero(np.diff(action[:, 6])) + 1) < set(targets) and len(targets) <= 8
