"""What a few episodes can and cannot show. Every interval is at 95%."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from math import comb, inf, sqrt
from statistics import NormalDist
from typing import Literal

Interval = tuple[float, float]
Verdict = Literal["worse", "better", "no_worse", "different", "too_few_episodes"]

_Z = NormalDist().inv_cdf(0.975)
_BISECTIONS = 50


def wilson_interval(successes: int, episodes: int) -> Interval:
    centre = successes + _Z**2 / 2
    reach = _Z * sqrt(successes * (episodes - successes) / episodes + _Z**2 / 4)
    scale = episodes + _Z**2
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)


def median_interval(values: Sequence[float]) -> Interval | None:
    """An interval for the median that holds for any distribution. It needs six values."""
    ordered, n = sorted(values), len(values)
    tails = accumulate(comb(n, k) for k in range(n))
    outside = sum(40 * tail <= 1 << n for tail in tails)  # 1 in 40 on each side
    return (ordered[outside - 1], ordered[-outside]) if outside else None


def judge(gain: Interval | None, margin: float) -> Verdict:
    """`margin` is the greatest loss that still counts as no worse."""
    low, high = gain or (-inf, inf)
    if high < 0:
        return "worse"
    if low > 0:
        return "better"
    return "no_worse" if low > -margin else "too_few_episodes"


@dataclass(frozen=True)
class PairedEpisodes:
    """Episodes that two policies played from the same start."""

    episodes: int
    lost: int
    """The number of episodes in which only the baseline succeeded."""
    gained: int

    @property
    def difference(self) -> float:
        return (self.gained - self.lost) / self.episodes

    @property
    def p_value(self) -> float:
        """McNemar's exact test: the chance of so uneven a split if neither policy is better."""
        changed = self.lost + self.gained
        tail = sum(comb(changed, k) for k in range(min(self.lost, self.gained) + 1))
        return min(1.0, 2 * tail / (1 << changed))

    @property
    def interval(self) -> Interval:
        """Tango's score interval for the difference, with a continuity correction.

        Unlike the normal approximation, it does not shrink to nothing when no episode changed.
        """
        mirrored = PairedEpisodes(self.episodes, self.gained, self.lost)
        return self._lower_bound(), -mirrored._lower_bound()

    def _lower_bound(self) -> float:
        rejected, accepted = -1.0, self.difference
        for _ in range(_BISECTIONS):
            middle = (rejected + accepted) / 2
            if self._exceeds(middle):
                rejected = middle
            else:
                accepted = middle
        return accepted

    def _exceeds(self, difference: float) -> bool:
        """Whether the counts are too good for this to be the true difference."""
        n, lost, gained = self.episodes, self.lost, self.gained
        # The likeliest chance of losing an episode, given the difference, solves a quadratic.
        b = (2 * n - gained + lost) * difference - gained - lost
        c = -lost * difference * (1 - difference)
        losing = (sqrt(max(0, b * b - 8 * n * c)) - b) / (4 * n)
        variance = n * (2 * losing + difference * (1 - difference))
        return gained - lost - n * difference - 1 > _Z * sqrt(max(0, variance))

    def verdict(self, margin: float) -> Verdict:
        return judge(self.interval, margin)

    def episodes_needed(self, margin: float) -> int | None:
        """Roughly how many episodes would give a verdict, if these rates stayed the same."""
        for times in (2, 3, 4, 5, 7, 10, 15, 20, 30, 50, 100):
            more = PairedEpisodes(self.episodes * times, self.lost * times, self.gained * times)
            if more.verdict(margin) != "too_few_episodes":
                return more.episodes
        return None
