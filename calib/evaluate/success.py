"""From the outcomes of episodes to success rates, and to a verdict against a baseline."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from calib.base.errors import shortlist
from calib.evaluate.statistics import Interval, PairedEpisodes, Verdict, wilson_interval

_FEWEST_TO_DOUBT = 3  # lost episodes of one task, since rounding alone can lose one or two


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
    tasks: dict[str, PairedEpisodes]
    causes: list[str] = field(default_factory=list)
    """The tasks that decided the verdict, if the rate over all of them did not."""


def count_success(outcomes: Sequence[Outcome]) -> Success:
    tasks = {task: _rate(group) for task, group in _by_task(outcomes).items()}
    return Success(**vars(_rate(outcomes)), tasks=tasks, outcomes=list(outcomes))


def compare_success(policy: Success, baseline: Success, margin: float) -> SuccessChange:
    pairs = _pair(policy.outcomes, baseline.outcomes)
    theirs = _by_task(baseline.outcomes)
    tasks = {task: _pair(ours, theirs[task]) for task, ours in _by_task(policy.outcomes).items()}
    verdict, causes = _judge(pairs, tasks, margin)
    needed = None
    if not (policy.successes or baseline.successes):
        verdict = "too_few_episodes"
        summary = (
            "Too few successful episodes to tell: neither policy had one. Check that the "
            "baseline was trained for these cameras, tasks and instructions."
        )
    else:
        if verdict == "too_few_episodes" and not causes:
            needed = pairs.episodes_needed(margin)
        summary = _in_words(pairs, verdict, {task: tasks[task] for task in causes}, margin)
        summary += f" At these rates, about {needed:,} episodes would tell." if needed else ""
    figures = (pairs.difference, pairs.interval, pairs.p_value, margin, pairs.lost, pairs.gained)
    return SuccessChange(verdict, summary, *figures, needed, tasks, causes)


def _judge(
    pairs: PairedEpisodes, tasks: Mapping[str, PairedEpisodes], margin: float
) -> tuple[Verdict, list[str]]:
    """Gains elsewhere can hide a task that is broken, so each task is judged as well."""
    verdict = pairs.verdict(margin)
    if verdict == "worse":
        return verdict, []
    fallen = {task: own for task, own in tasks.items() if own.difference < -margin}
    # Of many tasks, one will look bad by chance. Bonferroni's correction allows for that.
    if worse := [task for task, own in fallen.items() if own.p_value * len(tasks) < 0.05]:
        return "worse", worse
    doubts = [
        task
        for task, own in fallen.items()
        if own.p_value < 0.05 or (own.difference <= -0.5 and own.lost >= _FEWEST_TO_DOUBT)
    ]
    return "too_few_episodes" if doubts else verdict, doubts


def _in_words(
    pairs: PairedEpisodes, verdict: Verdict, causes: Mapping[str, PairedEpisodes], margin: float
) -> str:
    opening = {
        "worse": "Worse than the baseline",
        "better": "Better than the baseline",
        "no_worse": f"No more than {100 * margin:g} points worse than the baseline",
        "too_few_episodes": "Too few episodes to tell",
    }[verdict]
    if causes:
        counts = (f"{task} ({own.lost} lost of {own.episodes})" for task, own in causes.items())
        joint = " in" if verdict == "worse" else ", and it may be worse in"
        opening += f"{joint} {shortlist(counts, 3)}. Over all tasks"
    low, high = pairs.interval
    return (
        f"{opening}: {pairs.lost} lost and {pairs.gained} gained of {pairs.episodes}, a change of "
        f"{100 * pairs.difference:+.1f} points (95%: {100 * low:+.1f} to {100 * high:+.1f})."
    )


def _rate(outcomes: Sequence[Outcome]) -> Rate:
    episodes, successes = len(outcomes), sum(outcome.success for outcome in outcomes)
    return Rate(successes / episodes, episodes, successes, wilson_interval(successes, episodes))


def _pair(ours: Sequence[Outcome], theirs: Sequence[Outcome]) -> PairedEpisodes:
    if [(o.task, o.seed) for o in ours] != [(o.task, o.seed) for o in theirs]:
        raise ValueError("Only episodes with the same tasks and seeds can be paired.")
    changes = [a.success - b.success for a, b in zip(ours, theirs, strict=True)]
    return PairedEpisodes(len(changes), lost=changes.count(-1), gained=changes.count(1))


def _by_task(outcomes: Sequence[Outcome]) -> dict[str, list[Outcome]]:
    groups = defaultdict(list)
    for outcome in outcomes:
        groups[outcome.task].append(outcome)
    return groups
