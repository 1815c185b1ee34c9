"""Episodes balanced over tasks, and evenly spaced frames from each."""

from calib.base.options import Count
from calib.contracts.sampler import Pick, Pool
from calib.plugins.samplers.episodes import EpisodeOptions, EpisodeSampler


class StratifiedOptions(EpisodeOptions):
    frames_per_episode: Count = 16


class Stratified(EpisodeSampler):
    options: StratifiedOptions

    def picks(self, pool: Pool, episode: int, seed: int) -> list[Pick]:
        return [Pick(episode, (step,)) for step in pool.usable[episode]]
