from math import comb

import pytest

from calib.evaluate.statistics import PairedEpisodes, median_interval, wilson_interval
from calib.evaluate.success import Outcome, compare_success, count_success


def success(flags):
    return count_success([Outcome("push", seed, bool(f), 1) for seed, f in enumerate(flags)])


@pytest.mark.parametrize(
    ("successes", "episodes", "expected"),
    [(81, 263, (0.2553, 0.3662)), (0, 20, (0, 0.1611)), (29, 29, (0.8830, 1))],
)
def test_wilson_intervals_are_newcombes_published_ones(successes, episodes, expected):
    assert wilson_interval(successes, episodes) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("episodes", "lost", "gained", "verdict", "p_value"),
    [
        (40, 7, 0, "worse", 2 / 2**7),
        (40, 0, 7, "better", 2 / 2**7),
        (40, 5, 0, "too_few_episodes", 2 / 2**5),
        (40, 2, 2, "too_few_episodes", 1),
        (40, 0, 0, "too_few_episodes", 1),
        (200, 0, 0, "no_worse", 1),
        (400, 9, 8, "no_worse", 1),
        (1, 1, 0, "too_few_episodes", 1),
    ],
)
def test_verdicts(episodes, lost, gained, verdict, p_value):
    pairs = PairedEpisodes(episodes, lost, gained)
    assert (pairs.verdict(0.05), pairs.p_value) == (verdict, pytest.approx(p_value))
    assert -1 <= pairs.interval[0] <= pairs.difference <= pairs.interval[1] <= 1


def test_the_paired_interval_holds_the_true_difference_95_times_in_100():
    n = 30
    tables = {
        (b, c): PairedEpisodes(n, b, c).interval for b in range(n + 1) for c in range(n + 1 - b)
    }
    for losing in (0, 0.02, 0.05, 0.1, 0.2, 0.4):
        for gaining in (0, 0.02, 0.1, 0.3):
            same = 1 - losing - gaining
            covered = sum(
                comb(n, b) * comb(n - b, c) * losing**b * gaining**c * same ** (n - b - c)
                for (b, c), (low, high) in tables.items()
                if low <= gaining - losing <= high
            )
            assert covered >= 0.95


def test_the_medians_interval_needs_six_values():
    assert median_interval(range(5)) is None
    assert median_interval(range(6)) == (0, 5)
    assert median_interval(range(20, 0, -1)) == (6, 15)


def test_too_few_episodes_comes_with_a_number_that_would_tell():
    change = compare_success(success([1, 0] * 20), success([1, 0] * 20), 0.05)
    assert (change.verdict, change.episodes_needed) == ("too_few_episodes", 120)
    assert change.summary.startswith("Too few episodes to tell: 0 lost and 0 gained of 40")


def test_two_policies_that_never_succeed_are_not_called_equally_good():
    change = compare_success(success([0] * 500), success([0] * 500), 0.05)
    assert change.verdict == "too_few_episodes" and "neither policy" in change.summary
