"""Chooses between a checkpoint's statistics and a dataset's, and computes the dataset's."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.base.terminal import progress
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signals
from calib.files.arrays import Array
from calib.files.cache import cached

Statistics = Mapping[str, list[float]]
StatisticsSource = Literal["auto", "checkpoint", "dataset"]
Extract = Callable[[Signals], Mapping[str, Array | None]]
_QUANTILES = {"q01": 0.01, "q10": 0.1, "q90": 0.9, "q99": 0.99}


class _Result(NamedTuple):
    statistics: dict[str, dict[str, list[float]]]
    damaged: list[str]


def choose_statistics(
    asked: StatisticsSource, dataset: Dataset, lacking: str | None, advice: str
) -> StatisticsSource:
    """Settle `auto`. `lacking` names the statistics that the checkpoint lacks, if it lacks any."""
    if asked == "dataset" or not lacking:
        return "dataset" if asked == "dataset" else "checkpoint"
    missing = f"The checkpoint has no {lacking}"
    if asked == "checkpoint":
        raise CalibError(f"{missing}. Use the dataset's with model.statistics=dataset. {advice}")
    warn(f"{missing}, so they are computed from the dataset, as fine-tuning would. {advice}")
    return "dataset"


def dataset_statistics(
    dataset: Dataset, purpose: str, extract: Extract
) -> Mapping[str, Statistics]:
    """The statistics of each signal that `extract` gives, over every step of every split.

    They are cached, and `purpose` keeps the results of different extractions apart.
    """
    splits = dataset.every_split()
    key = (purpose, [split.index.fingerprint for split in splits], dataset.options.identity())

    def compute() -> _Result:
        found: dict[str, list[Array]] = defaultdict(list)
        damaged: list[str] = []
        episodes = [(split, episode) for split in splits for episode in range(len(split.episodes))]
        with progress("Statistics", len(episodes), "episode") as bar:
            for split, episode in episodes:
                with split.tolerating(damaged):
                    for name, values in extract(split.trajectory(episode)).items():
                        found[name] += [] if values is None else [values.astype(np.float32)]
                bar.update()
        return _Result({k: _summarize(k, parts) for k, parts in found.items() if parts}, damaged)

    stamp = " ".join(split.cache_stamp for split in splits)
    statistics, damaged = cached("statistics", key, _Result, compute, stamp)
    if damaged:
        warn(f"The statistics of {dataset.name} leave out damaged data: {shortlist(damaged, 3)}")
    return statistics


def _summarize(name: str, parts: list[Array]) -> dict[str, list[float]]:
    if len({part.shape[1] for part in parts}) > 1:
        raise CalibError(f"The episodes differ in the width of their {name}. Use each kind alone.")
    values = np.concatenate(parts)
    # A list of levels makes NumPy work in float64, which the original's statistics rely on.
    quantiles = np.quantile(values, list(_QUANTILES.values()), axis=0).tolist()
    moments = {
        stat: getattr(values, stat)(axis=0).tolist() for stat in ("mean", "std", "min", "max")
    }
    return moments | dict(zip(_QUANTILES, quantiles, strict=True))
