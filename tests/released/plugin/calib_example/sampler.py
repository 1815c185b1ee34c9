from calib.contracts.sampler import Pick, Pool
from calib.plugins.samplers.episodes import EpisodeSampler


class Last(EpisodeSampler):
    def picks(self, pool: Pool, episode: int, seed: int) -> list[Pick]:
        return [Pick(episode, (pool.usable[episode][-1],))]
