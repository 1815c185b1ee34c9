"""From the outcomes of episodes to success rates, and to a verdict against a baseline."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from calib.evaluate.statistics import Interval, Pairs, Verdict, wilson_interval


@dataclass(frozen=True)
class Outcome:
    task: str
    seed: int
    success: bool
    steps: int


@dataclass(frozen=True)
class Rate:
    success_rate: float
    episodes: int
    successes: int
    interval: Interval


@dataclass(frozen=True)
class Success(Rate):
    tasks: dict[str, Rate]
    outcomes: list[Outcome]


@dataclass(frozen=True)
class SuccessChange:
    verdict: Verdict
    summary: str
    difference: float
    """The policy's success rate less the baseline's."""
    interval: Interval
    p_value: float
    margin: float
    lost: int
    gained: int
    episodes_needed: int | None
    tasks: dict[str, Pairs]


def count_success(outcomes: Sequence[Outcome]) -> Success:
    tasks = {task: _rate(group) for task, group in _by_task(outcomes).items()}
    return Success(**vars(_rate(outcomes)), tasks=tasks, outcomes=list(outcomes))


def compare_success(policy: Success, baseline: Success, margin: float) -> SuccessChange:
    pairs = _pair(policy.outcomes, baseline.outcomes)
    theirs = _by_task(baseline.outcomes)
    tasks = {task: _pair(ours, theirs[task]) for task, ours in _by_task(policy.outcomes).items()}
    verdict, needed = pairs.verdict(margin), None
    if not (policy.successes or baseline.successes):
        verdict = "too_few_episodes"
        summary = (
            "Too few successful episodes to tell: neither policy had one. Check that the "
            "baseline was trained for these cameras, tasks and instructions."
        )
    else:
        needed = pairs.episodes_needed(margin) if verdict == "too_few_episodes" else None
        summary = _in_words(pairs, verdict, margin)
        summary += f" At these rates, about {needed:,} episodes would tell." if needed else ""
    figures = (pairs.difference, pairs.interval, pairs.p_value, margin, pairs.lost, pairs.gained)
    return SuccessChange(verdict, summary, *figures, needed, tasks)


def _in_words(pairs: Pairs, verdict: Verdict, margin: float) -> str:
    opening = {
        "worse": "Worse than the baseline",
        "better": "Better than the baseline",
        "no_worse": f"No more than {100 * margin:g} points worse than the baseline",
        "too_few_episodes": "Too few episodes to tell",
    }[verdict]
    low, high = pairs.interval
    return (
        f"{opening}: {pairs.lost} lost and {pairs.gained} gained of {pairs.episodes}, a change of "
        f"{100 * pairs.difference:+.1f} points (95%: {100 * low:+.1f} to {100 * high:+.1f})."
    )


def _rate(outcomes: Sequence[Outcome]) -> Rate:
    episodes, successes = len(outcomes), sum(outcome.success for outcome in outcomes)
    return Rate(successes / episodes, episodes, successes, wilson_interval(successes, episodes))


def _pair(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> Pairs:
    if [(o.task, o.seed) for o in ours] != [(o.task, o.seed) for o in theirs]:
        raise ValueError("Only episodes with the same tasks and seeds can be paired.")
    changes = [a.success - b.success for a, b in zip(ours, theirs, strict=True)]
    return Pairs(len(changes), lost=changes.count(-1), gained=changes.count(1))


def _by_task(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.task].append(outcome)
    return groups
