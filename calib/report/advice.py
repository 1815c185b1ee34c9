"""What to change about a set's choice of frames. docs/sets.md says how each limit was measured."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from calib.base.errors import shortlist
from calib.contracts.sample import Content
from calib.sets.coverage import BANDS, SIGNALS, Survey

JUDGED: tuple[Content, ...] = ("embeddings", "targets", "observations")
"""The other contents choose their frames by rules of their own, such as every keyframe."""
FEWEST_FRAMES = 8
GOOD_FRAMES = 64
SHARE_OF_CHANCE = 0.8
MOST_DUPLICATES = 0.5
# A dataset with over 128 tasks, the frames of experiment=quantize, has free text for instructions.
# A set cannot hold them all, so 32 are enough: one for each episode of that experiment.
_MOST_TASKS, _ENOUGH_TASKS = 128, 32


def advise(
    content: Content, frames: int, surveys: Sequence[Survey], sampler: Mapping[str, Any]
) -> list[str]:
    """`sampler` holds the keys that the set was made with, so that the advice changes them."""
    if content not in JUDGED:
        return []
    tasks = sum(len(survey.tasks) for survey in surveys if len(survey.tasks) <= _MOST_TASKS)
    spread = _spread_wider(surveys, sampler, max(GOOD_FRAMES, tasks))
    advice = []
    if frames < FEWEST_FRAMES:
        count = f"{frames} frames are" if frames > 1 else "1 frame is"
        advice.append(f"{count} too few: a set needs at least {FEWEST_FRAMES}. {spread}")
    for survey in surveys:
        advice += [f"{fault} {spread}" for fault in (*_missing(survey), *_uncovered(survey))]
        if (share := survey.duplicates) > MOST_DUPLICATES:
            fewer = min(GOOD_FRAMES, max(FEWEST_FRAMES, round(survey.frames * (1 - share))))
            fix = f"Take fewer, further apart: {_sized(sampler, fewer)}."
            advice.append(
                f"{share:.0%} of the frames of {survey.name} are near-duplicates of an earlier "
                f"one. {fix if fewer < survey.frames else spread}"
            )
    return advice


def by_chance(frames: int) -> float:
    """The mean coverage of n frames that are drawn at random: 1 - (1 - 1 / BANDS)^n."""
    return 1 - (1 - 1 / BANDS) ** frames


def coverage_by_chance(datasets: Iterable[str]) -> float:
    """The yardstick for a whole set's coverage, from the dataset of each of its frames."""
    counts = Counter(datasets)
    return sum(frames * by_chance(frames) for frames in counts.values()) / counts.total()


def least_coverage(frames: int) -> float:
    return SHARE_OF_CHANCE * by_chance(max(frames, FEWEST_FRAMES))


def _missing(survey: Survey) -> Iterator[str]:
    total, missing = len(survey.tasks), len(survey.missing_tasks)
    if total - missing < (total if total <= _MOST_TASKS else _ENOUGH_TASKS):
        yield (
            f"{missing} of the {total} tasks of {survey.name} {'are' if missing > 1 else 'is'} "
            f"missing: {shortlist(map(repr, sorted(survey.missing_tasks)), 3)}."
        )


def _uncovered(survey: Survey) -> Iterator[str]:
    if survey.episodes == 1 < min(survey.possible_episodes, survey.frames):
        yield f"Only 1 of the {survey.possible_episodes} episodes of {survey.name} is used."
    least, poor = least_coverage(survey.frames), []
    for signal in SIGNALS:
        if (share := survey.coverage(signal)) is not None and share < least:
            worst = min(survey.dimensions[signal], key=lambda dimension: dimension.coverage)
            poor.append(f"{share:.0%} of the {signal}s (worst: '{worst.name}')")
    if poor:
        yield f"Coverage of {survey.name} is poor: {' and '.join(poor)}, under {least:.0%}."


def _spread_wider(surveys: Sequence[Survey], sampler: Mapping[str, Any], frames: int) -> str:
    if surveys and all(survey.frames >= survey.possible_frames for survey in surveys):
        return "There are no more steps to take: add episodes, or loosen the sampler's filters."
    asked = sampler.get("frames") or 0
    if asked < frames:
        return f"Use {_sized(sampler, frames)}."
    if sampler["plugin"] != "stratified":
        return "Use sampler=stratified."
    return f"Use sampler.frames={2 * asked}, or weight tasks as the data does: sampler=uniform."


def _sized(sampler: Mapping[str, Any], frames: int) -> str:
    takes_frames = "frames" in sampler or "episodes" in sampler
    return f"{'' if takes_frames else 'sampler=stratified '}sampler.frames={frames}"
