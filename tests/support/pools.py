"""Datasets as a sampler sees them, without files."""

import numpy as np
from hypothesis import strategies as st

from calib.base import registry
from calib.contracts.episodes import Episode, Signals
from calib.contracts.sampler import Pool

SAMPLERS = [
    {"plugin": "stratified"},
    {"plugin": "uniform", "frames": 50},
    {"plugin": "window", "length": 3, "interval": 2, "stride": 3},
    {"plugin": "keyframe"},
    {"plugin": "keyframe", "augment_every": 4},
    {"plugin": "keyframe", "method": "random"},
    {"plugin": "keyframe", "method": "fixed_interval"},
]
episode_lists = st.lists(st.tuples(st.integers(0, 7), st.integers(20, 40)), min_size=2, max_size=60)
seeds = st.integers(0, 2**40)


def pool(episodes, tail=7, name="pool", blank=(), **fields):
    """`episodes` are (task, length); a task is a text or a number. `blank` steps have none."""

    def signals(episode):
        length, random = episodes[episode][1], np.random.default_rng(episode)
        gripper = (np.arange(length) // 9 % 2)[:, None]
        tasks = ["" if step in blank else listed[episode].task for step in range(length)]
        state = random.normal(size=(length, 3)).cumsum(0)
        return Signals(np.arange(length), tasks, state=state, gripper=gripper)

    listed = [Episode(t if isinstance(t, str) else f"task {t}", n, "") for t, n in episodes]
    return Pool(name, listed, [range(length - tail) for _, length in episodes], signals, **fields)


def plan(config, pool, seed=0, **changes):
    return plans(config, [pool], seed, **changes)[0]


def plans(config, pools, seed=0, **changes):
    return registry.build("sampler", config | changes).choose(pools, seed)
