"""Choosing episodes by task and by number, with built-in samplers and with other people's."""

from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from calib import CalibError
from calib.base import notices
from calib.base.options import Options
from calib.contracts.sampler import Pick, Sampler
from calib.plugins.samplers.episodes import EpisodeSampler
from tests.support import datasets
from tests.support.pools import SAMPLERS, episode_lists, plan, plans, pool, seeds

TASKS = ["Open the drawer", "put [red] cup, then stop", "put r cup, then stop", "ok?", "ok!", "12"]
NAMED = pool([(task, 20) for task in TASKS])
few_episodes = episode_lists.map(lambda episodes: episodes[:14])


def chosen(**filters):
    return sorted({pick.episode for pick in plan(SAMPLERS[0], NAMED, **filters)})


@pytest.mark.parametrize("config", SAMPLERS)
@given(episodes=few_episodes, seed=seeds, data=st.data())
def test_filters_leave_what_passes_all_three_on_its_side_of_the_split(config, episodes, seed, data):
    present = st.sampled_from([task for task, _ in episodes])
    wanted, unwanted = (
        data.draw(st.sets(present, min_size=1)),
        data.draw(st.sets(present, max_size=1)),
    )
    last = data.draw(st.integers(0, len(episodes) - 1))
    passing = {n for n in range(last + 1) if episodes[n][0] in wanted - unwanted}
    assume(passing)
    filters = {
        "tasks": [f"task {task}" for task in wanted],
        "exclude_tasks": [f"*{task}" for task in unwanted],
        "only_episodes": f"0-{last}",
    }
    for part in ("calibration", "holdout"):
        whole = plan(config, pool(episodes), seed, part=part, frames=-1)
        expected = [pick for pick in whole if pick.episode in passing]
        found = []
        with suppress(CalibError):  # Which is right only if nothing is expected.
            found = plan(config, pool(episodes), seed, part=part, frames=-1, **filters)
        assert found == expected


@pytest.mark.parametrize("config", SAMPLERS)
def test_the_size_and_the_balance_hold_after_filtering(config):
    episodes = [(n % 4, 60) for n in range(40)]
    picks = plan(config, pool(episodes), frames=32, tasks="task [0-2]", exclude_tasks="task 1")
    counts = Counter(pick.episode % 4 for pick in picks)
    assert len(picks) == 32 and set(counts) == {0, 2}
    assert counts[0] == 16 or config["plugin"] == "uniform"


@pytest.mark.parametrize(
    ("tasks", "episodes"),
    [
        ("put [red] cup, then stop", [1]),
        ("*[red]*", [1]),
        ("put [rs] cup*", [2]),
        ("put*", [1, 2]),
        ("ok?", [3]),
        ("o??", [3, 4]),
        (" open the  drawer", [0]),
        (["*DRAWER", 12], [0, 5]),
    ],
)
def test_a_text_is_itself_before_it_is_a_pattern(tasks, episodes):
    assert chosen(tasks=tasks) == episodes
    assert chosen(exclude_tasks=tasks) == sorted(set(range(6)) - set(episodes))


@pytest.mark.parametrize("given", [[0, "2-4"], "0, 2-4", [4, 3, 2, 0, 0]])
def test_episodes_by_number(given):
    assert chosen(only_episodes=given) == [0, 2, 3, 4] and chosen(only_episodes=0) == [0]


def test_listed_episodes_are_all_used_and_a_filter_raises_no_warning():
    many = pool([(n % 4, 20) for n in range(20)])
    with notices.recording() as warnings:
        assert len(plan(SAMPLERS[0], many, only_episodes="2-16", frames_per_episode=1)) == 15
        assert len(plan(SAMPLERS[0], many, tasks="task 1", frames_per_episode=1)) == 5
    assert warnings == []


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"tasks": ["ok?", "drawer"]}, "'drawer' of sampler.tasks matches no task.*'Open the"),
        ({"exclude_tasks": "*mug*"}, "sampler.exclude_tasks matches no task.*'12', 'Open the"),
        ({"exclude_tasks": "*"}, "No episode passes sampler.exclude_tasks. The tasks are: '12'"),
        ({"tasks": "12", "only_episodes": 0}, "passes sampler.tasks and sampler.only_episodes"),
        ({"tasks": []}, "sampler.tasks.* is not valid"),
        ({"only_episodes": "3-6"}, "names episode 6.*numbered 0 to 5"),
        ({"only_episodes": "0-99999999999999999999"}, "numbered 0 to 5"),
        ({"only_episodes": "4-2"}, "include both ends"),
        ({"only_episodes": "0:3"}, "include both ends"),
        ({"only_episodes": [-1]}, "numbers from 0"),
        ({"episodes": [1, 2]}, "with sampler.only_episodes"),
    ],
)
def test_a_filter_that_cannot_be_met_says_why(filters, message):
    with pytest.raises(CalibError, match=message):
        chosen(**filters)


@pytest.mark.parametrize("config", SAMPLERS)
def test_a_task_of_one_dataset_in_a_mixture_gets_all_the_frames(config):
    pools = [pool([(task, 40)] * 8) for task in ("first", "second")]
    assert list(map(len, plans(config, pools, frames=12, tasks="second"))) == [0, 12]


class Bare(Sampler):
    def plan(self, pools, seed):
        return [[Pick(n, (0,)) for n in range(len(pool.episodes))] for pool in pools]


class Step(Options):
    step: int = 3


class Fixed(EpisodeSampler):
    options: Step

    def picks(self, pool, episode, seed):
        return [Pick(episode, (self.options.step,))]


def outside(sampler, **keys):
    inherited = dict.fromkeys(["tasks", "exclude_tasks", "only_episodes"])
    options = sampler.options_class().parse(inherited | keys, "sampler")
    return [(pick.episode, pick.step) for pick in sampler(options).choose([NAMED], 0)[0]]


def test_an_outside_sampler_gains_the_shared_keys():
    assert outside(Bare, tasks="ok*") == [(3, 0), (4, 0)]
    assert outside(Fixed, tasks="ok*", step=5) == [(3, 5), (4, 5)]
    assert len(outside(Fixed, episodes=4)) == len(outside(Fixed, frames=4)) == 4


def test_filters_from_the_command_line_and_on_a_replay(collect):
    def episodes(*overrides):
        samples = collect(*overrides, "targets_only=true")
        return samples, sorted(set(samples.frames["episode"].to_pylist()))

    source, found = episodes("sampler.only_episodes=[0,3-4]")
    assert found == [0, 3, 4]
    replay = ["sampler=replay", f"sampler.source={source.path}"]
    drawer, found = episodes(*replay, "sampler.tasks=*drawer")
    assert found == [0, 3] and len(drawer) == 10
    assert episodes(*replay, f"sampler.exclude_tasks={datasets.TASKS[0]}")[1] == [4]
    with pytest.raises(CalibError, match=r"No frame of .* passes sampler\.only_episodes"):
        episodes(*replay, "sampler.only_episodes=1")


def test_uniform_takes_its_default_for_null_frames():
    assert len(plan({"plugin": "uniform"}, pool([("task", 200)]), frames=None)) == 160
