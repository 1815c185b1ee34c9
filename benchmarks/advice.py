"""Where the thresholds of a set's advice come from: python -m benchmarks.advice DATASET…

It measures the demo and each dataset given, without a model.
"""

import logging
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import combinations, islice
from typing import Any

import numpy as np

import calib
from calib.base import registry
from calib.base.notices import log
from calib.base.spacing import evenly_spaced
from calib.base.terminal import print_table
from calib.contracts.dataset import Dataset
from calib.contracts.opening import build_dataset
from calib.contracts.sampler import Pool
from calib.report.advice import advise, by_chance
from calib.sets.coverage import SIGNALS, Survey, survey_set

SEEDS = range(5)
RECIPE = {"episodes": 32, "frames_per_episode": 4}
SETS: dict[str, dict[str, Any]] = {
    **{f"frames={n}": {"frames": n} for n in (8, 16, 32, 64)},
    "frames=64, holdout": {"frames": 64, "part": "holdout"},
    "quantize": RECIPE | {"part": "calibration"},
    "quantize, holdout": RECIPE | {"part": "holdout"},
    "two frames": {"episodes": 1, "frames_per_episode": 2},
    "one episode": {"episodes": 1, "frames_per_episode": 64},
    "only ends": {"episodes": 32, "frames_per_episode": 2},
}
DISTANCES = (0.05, 0.1, 0.2, 0.4)


def sampled(dataset: Dataset, keys: dict[str, Any], seed: int) -> Survey:
    steps = [episode.steps for episode in dataset.episodes]
    pool = Pool(dataset.name, dataset.episodes, steps, dataset.trajectory)
    sampler = registry.build("sampler", {"plugin": "stratified", **keys})
    (picks,) = sampler.choose([pool], seed)
    rows = [{"dataset": pool.name, "episode": pick.episode, "step": pick.step} for pick in picks]
    return survey_set(rows, [dataset], [pool], sampler)[0]


def consecutive(dataset: Dataset) -> Survey:
    picks = ((n, step) for n, episode in enumerate(dataset.episodes) for step in episode.steps)
    usable = {n: len(episode.steps) for n, episode in enumerate(dataset.episodes)}
    return Survey(dataset, islice(picks, 64), usable)


def summary(surveys: Sequence[Survey]) -> list[object]:
    """Over the seeds. Coverage is that of the state or the action, whichever is less."""

    def span(shares: Sequence[float]) -> str:
        return f"{min(shares):.0%} to {max(shares):.0%}"

    covered = [min(filter(None, map(survey.coverage, SIGNALS))) for survey in surveys]
    relative = [share / by_chance(s.frames) for share, s in zip(covered, surveys, strict=True)]
    advised = sum(bool(advise("embeddings", s.frames, [s], {})) for s in surveys)
    duplicates = span([survey.duplicates for survey in surveys])
    return [
        surveys[0].frames,
        span(covered),
        span(relative),
        duplicates,
        f"{advised}/{len(surveys)}",
    ]


def picture_changes(dataset: Dataset) -> Iterator[str]:
    """How much the main camera changes between steps that lie from half a distance to it apart.

    The unit is its median change between any two steps of the episode.
    """
    survey, distances, changes = consecutive(dataset), [], []
    for episode in evenly_spaced(range(len(dataset.episodes)), 4):
        signals = dataset.trajectory(episode)
        places, camera = survey.places(signals), dataset.rig.in_order()[0]
        frames = dataset.images(episode, signals.step.tolist(), camera)[:, ::4, ::4].astype("f4")
        pairs = evenly_spaced(list(combinations(range(len(frames)), 2)), 2000)
        change = np.array([np.abs(frames[a] - frames[b]).mean() for a, b in pairs])
        changes += (change / np.median(change)).tolist()
        distances += [float(np.linalg.norm(places[a] - places[b])) for a, b in pairs]
    for most in DISTANCES:
        found = [c for c, apart in zip(changes, distances, strict=True) if most / 2 <= apart < most]
        yield f"{most}: {np.median(found):.0%}" if found else f"{most}: -"


def measure(dataset: Dataset) -> None:
    dataset.trajectory = cache(dataset.trajectory)  # type: ignore[method-assign]
    sets = {name: [sampled(dataset, keys, seed) for seed in SEEDS] for name, keys in SETS.items()}
    sets["consecutive"] = [consecutive(dataset)]
    print(f"\n{dataset.name}, {len(dataset.episodes)} episodes")
    header = ("set", "frames", "coverage", "of chance", "duplicates", "advised")
    print_table(header, [[name, *summary(surveys)] for name, surveys in sets.items()])
    print("Picture change by distance:", ", ".join(picture_changes(dataset)))


if __name__ == "__main__":
    log.setLevel(logging.ERROR)
    measure(build_dataset({"plugin": "demo"}))
    for location in sys.argv[1:]:
        measure(calib.open_dataset(location))
