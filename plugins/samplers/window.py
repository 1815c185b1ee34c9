"""Runs of equally spaced steps. Nothing is padded, so a short episode gives none."""

from collections.abc import Iterator

from pydantic import PositiveInt

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.sampler import Pick, Pool
from calib.plugins.samplers.episodes import EpisodeOptions, EpisodeSampler


class WindowOptions(EpisodeOptions):
    length: PositiveInt = 8
    interval: PositiveInt = 1
    stride: PositiveInt = 1

    @property
    def span(self) -> int:
        return (self.length - 1) * self.interval + 1


class Window(EpisodeSampler):
    options: WindowOptions
    more_picks = (
        "A window counts as one frame; a lower sampler.stride or sampler.length gives more."
    )

    def picks(self, pool: Pool, episode: int, seed: int) -> list[Pick]:
        return list(self._windows(pool, episode))

    def fitting(self, pool: Pool, episodes: list[int]) -> list[int]:
        found = [episode for episode in episodes if any(self._windows(pool, episode))]
        if not found:
            longest = max(len(pool.episodes[episode].steps) for episode in episodes)
            raise CalibError(
                f"No window fits: one spans {self.options.span} steps and must start where the "
                f"model can, and the longest episode of {pool.name} has {longest}. "
                "Lower sampler.length, sampler.interval or sampler.stride."
            )
        if short := len(episodes) - len(found):
            warn(f"{short} episodes of {pool.name} are too short for a window and are left out.")
        return found

    def _windows(self, pool: Pool, episode: int) -> Iterator[Pick]:
        steps, usable, span = pool.episodes[episode].steps, pool.usable[episode], self.options.span
        for start in range(0, len(steps) - span + 1, self.options.stride):
            if steps[start] in usable:
                yield Pick(episode, tuple(steps[start : start + span : self.options.interval]))
