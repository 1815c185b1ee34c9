"""Chains of keyframes: start → k0, k0 → k1, …, as PerAct's replay buffer holds them."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.episodes import Signals
from calib.contracts.sampler import Pick, Pool
from calib.plugins.samplers import keyframe_discovery as discovery
from calib.plugins.samplers.episodes import EpisodeOptions, EpisodeSampler


class KeyframeOptions(EpisodeOptions):
    method: Literal["heuristic", "fixed_interval", "random"] = "heuristic"
    stopping_delta: NonNegativeFloat = 0.1
    augment_every: PositiveInt | None = None
    denoise: bool | None = None

    def identity(self) -> dict[str, Any]:
        return {k: v for k, v in super().identity().items() if (k, v) != ("denoise", None)}


class Keyframe(EpisodeSampler):
    options: KeyframeOptions
    more_picks = "Only the steps of its chains count; sampler.augment_every=N starts more chains."

    def fitting(self, pool: Pool, episodes: list[int]) -> list[int]:
        method = self.options.method
        least = 2 if method == "heuristic" else discovery.FIXED_COUNT
        found = [episode for episode in episodes if len(pool.episodes[episode].steps) >= least]
        why = f"sampler.method={method} needs {least} steps"
        if not found:
            raise CalibError(
                f"{why}, and no episode of {pool.name} is that long. Use another method or sampler."
            )
        if short := len(episodes) - len(found):
            warn(f"{why}, so {short} shorter episodes of {pool.name} are left out.")
        return found

    def picks(self, pool: Pool, episode: int, seed: int) -> list[Pick]:
        signals = pool.signals(episode)
        steps = signals.step.tolist()
        keyframes = [steps[row] for row in self._keyframes(signals, seed)]
        starts = steps[: -1 : self.options.augment_every or len(steps)]
        picks = [pick for start in starts for pick in _chain(episode, start, keyframes)]
        if pool.uses_targets:
            return picks
        distinct: dict[int, Pick] = {}
        for pick in picks:
            usable = pool.usable[episode]
            step = usable[max(0, bisect_right(usable, pick.step) - 1)]
            distinct.setdefault(step, replace(pick, steps=(step,)))
        return [distinct[step] for step in sorted(distinct)]

    def _keyframes(self, signals: Signals, seed: int) -> list[int]:
        if self.options.method == "fixed_interval":
            return discovery.fixed_interval(len(signals.step))
        if self.options.method == "random":
            return discovery.at_random(len(signals.step), seed)
        options = self.options
        denoise = options.frames is not None if options.denoise is None else options.denoise
        return discovery.heuristic(signals, options.stopping_delta, denoise)


def _chain(episode: int, start: int, keyframes: list[int]) -> list[Pick]:
    targets = [keyframe for keyframe in keyframes if keyframe > start]
    return [
        Pick(episode, (step,), target, position, terminal=target == targets[-1])
        for position, (step, target) in enumerate(zip([start, *targets], targets, strict=False))
    ]
