from calib.plugin import EpisodeSampler, Pick, Pool


class Last(EpisodeSampler):
    def picks(self, pool: Pool, episode: int, seed: int) -> list[Pick]:
        return [Pick(episode, (pool.usable[episode][-1],))]
