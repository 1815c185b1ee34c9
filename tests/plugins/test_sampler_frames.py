"""`sampler.frames`: one exact size for every sampler."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from calib.base import notices
from tests.support import datasets
from tests.support.pools import SAMPLERS, episode_lists, plan, plans, pool, seeds

BALANCING = [config for config in SAMPLERS if config["plugin"] != "uniform"]
STRATIFIED, UNIFORM = SAMPLERS[:2]
FORTY = [(n % 4, 60 + n) for n in range(40)]
few_episodes = episode_lists.map(lambda episodes: episodes[:12])
counts = st.integers(1, 200)


@pytest.mark.parametrize("config", SAMPLERS)
@given(episodes=few_episodes, seed=seeds, frames=counts, blank=st.sets(st.integers(1, 30)))
def test_exact_distinct_and_repeatable_or_all_with_a_warning(config, episodes, seed, frames, blank):
    data = pool(episodes, blank=blank, needs_instruction=True)
    every = {pick for pick in plan(config, data, seed, frames=-1) if pick.step not in blank}
    with notices.recording() as warnings:
        picks = plan(config, data, seed, frames=frames)
    assert len(picks) == len(set(picks)) == min(frames, len(every)) and set(picks) <= every
    assert picks == plan(config, data, seed, frames=frames)
    said = f"{frames} frames were asked of pool; it has {len(every)} to choose from"
    assert [said in warning for warning in warnings] == [True] * (frames > len(every))


@pytest.mark.parametrize("config", BALANCING)
@given(episodes=few_episodes, seed=seeds, frames=counts)
def test_tasks_differ_by_one_frame_unless_they_run_out(config, episodes, seed, frames):
    taken, offered = (
        Counter(episodes[pick.episode][0] for pick in plan(config, pool(episodes), seed, frames=n))
        for n in (frames, -1)
    )
    assert all(taken[task] >= min(max(taken.values()) - 1, offered[task]) for task in offered)


@pytest.mark.parametrize("config", SAMPLERS)
@given(episodes=few_episodes, first=seeds, second=seeds, frames=counts)
def test_calibration_and_holdout_share_no_episode(config, episodes, first, second, frames):
    calibration, holdout = (
        {pick.episode for pick in plan(config, pool(episodes), seed, part=part, frames=frames)}
        for part, seed in (("calibration", first), ("holdout", second))
    )
    assert calibration and holdout and not calibration & holdout


@pytest.mark.parametrize("config", BALANCING)
@pytest.mark.parametrize("frames", [16, 64])
def test_few_frames_come_from_many_episodes_and_all_through_the_motion(config, frames):
    picks = plan(config, pool(FORTY, tail=0), frames=frames)
    assert all(pick.step > 0 and pick.steps[-1] < FORTY[pick.episode][1] - 1 for pick in picks)
    per_episode = Counter(pick.episode for pick in picks)
    assert len(per_episode) == min(frames, 40) and max(per_episode.values()) <= 2
    thirds = np.bincount([3 * pick.step // FORTY[pick.episode][1] for pick in picks], minlength=3)
    assert thirds.min() >= frames / 6


@pytest.mark.parametrize("config", BALANCING)
def test_frames_overrules_the_older_keys_and_follows_the_seed(config):
    picks = plan(config, pool(FORTY), frames=64)
    assert picks == plan(config, pool(FORTY), frames=64, episodes=1, frames_per_episode=1)
    assert picks != plan(config, pool(FORTY), seed=1, frames=64)


@pytest.mark.parametrize("config", SAMPLERS)
def test_only_the_episodes_in_the_plan_are_read(config):
    whole, read = pool(FORTY * 10, needs_instruction=True), set()
    watched = replace(whole, signals=lambda episode: read.add(episode) or whole.signals(episode))
    assert {pick.episode for pick in plan(config, watched, frames=8)} == read


@pytest.mark.parametrize("config", SAMPLERS)
def test_a_mixture_shares_the_frames_as_its_quotas_say(config):
    pools = [pool(FORTY, quota=quota) for quota in (None, 10, 10, 30)]
    assert list(map(len, plans(config, pools, frames=60))) == [10, 10, 10, 30]
    assert sum(map(len, plans(config, pools, frames=64))) == 64


def test_what_one_dataset_of_a_mixture_lacks_comes_from_the_others():
    with notices.recording() as warnings:
        found = plans(STRATIFIED, [pool([(0, 12)]), pool(FORTY)], frames=64)
    assert list(map(len, found)) == [5, 59] and warnings == []


def test_uniform_keeps_its_picks_that_have_an_instruction():
    blank = range(10, 30)
    planned = plan(UNIFORM, pool(FORTY, blank=blank))
    mended = plan(UNIFORM, pool(FORTY, blank=blank, needs_instruction=True))
    assert {pick for pick in planned if pick.step not in blank} < set(mended)
    assert [pick.episode for pick in mended] == [pick.episode for pick in planned]


@pytest.mark.parametrize("sampler", ["stratified", "uniform", "keyframe", "window"])
def test_a_set_has_its_size_despite_damage_and_blank_steps(sampler, collect_smolvlm, tmp_path):
    episodes = datasets.episodes(9, length=24)
    episodes[1]["action"][3, 0] = np.nan
    for episode in episodes[2:]:
        episode["language_instruction"][4:14] = [""] * 10
    path = datasets.rlds(tmp_path / "data", episodes)
    job = [f"sampler={sampler}", "sampler.frames=9", "dataset.on_error=skip", "targets_only=true"]
    frames = collect_smolvlm(path, *job).frames.to_pylist()
    assert len(frames) == 9 and all(row["task"] and row["episode"] != 1 for row in frames)
