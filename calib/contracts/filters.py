"""The keys that every sampler has, which choose episodes by task or by number."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Annotated

from pydantic import BeforeValidator, Field

from calib.base.errors import CalibError, shortlist
from calib.base.options import ONE_IS_A_LIST, Options
from calib.contracts.episodes import Episode

_SPAN = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", re.ASCII)
_TASKS_SHOWN = 40


def _span(item: object) -> range:
    found = _SPAN.fullmatch(str(item))
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError("give numbers from 0 and ranges that include both ends, as in [3,7,10-19]")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _spans(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple | range) else str(value).split(",")
    return [f"{s.start}-{s[-1]}" if s[-1] > s.start else f"{s.start}" for s in map(_span, items)]


Texts = Annotated[list[str], ONE_IS_A_LIST]


class EpisodeFilter(Options):
    """An episode's task is its first instruction, and its number is its place in its dataset."""

    tasks: Annotated[Texts, Field(min_length=1)] | None = None
    exclude_tasks: Texts | None = None
    only_episodes: Annotated[list[str], BeforeValidator(_spans), Field(min_length=1)] | None = None

    def given(self) -> str:
        """The names of the filters in use, for a message. The text is empty if there are none."""
        keys = (key for key in EpisodeFilter.model_fields if getattr(self, key))
        return " and ".join(f"sampler.{key}" for key in keys)

    def passing(self, datasets: Sequence[Sequence[Episode]]) -> list[set[int]]:
        """The numbers of each dataset's episodes that pass. A filter that matches none is
        refused."""
        known = sorted({episode.task for episodes in datasets for episode in episodes})
        wanted = matching(self.tasks, known, "sampler.tasks") if self.tasks else set(known)
        wanted -= matching(self.exclude_tasks or (), known, "sampler.exclude_tasks")
        numbers = self._numbers(max(map(len, datasets)))
        found = [
            {n for n, episode in enumerate(episodes) if episode.task in wanted and n in numbers}
            for episodes in datasets
        ]
        if not any(found):
            raise CalibError(f"No episode passes {self.given()}. {name_tasks(known)}")
        return found

    def _numbers(self, count: int) -> Collection[int]:
        spans = [_span(item) for item in self.only_episodes or ()]
        if (last := max((span[-1] for span in spans), default=0)) >= count:
            raise CalibError(
                f"sampler.only_episodes names episode {last}, and the episodes are numbered "
                f"0 to {count - 1}. Correct it; a range includes both its ends."
            )
        return set().union(*spans) if spans else range(count)


def name_tasks(tasks: Collection[str]) -> str:
    return f"The tasks are: {shortlist(map(repr, sorted(tasks)), _TASKS_SHOWN)}."


def matching(patterns: Sequence[str], tasks: Sequence[str], key: str) -> set[str]:
    """The tasks that any of the patterns matches. `key` says where the user gave them."""
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := _meant_by(pattern, tasks)):
            raise CalibError(
                f"{pattern!r} of {key} matches no task. Give a whole text or a pattern "
                f"such as '*drawer*', and several as [a,b]. {name_tasks(tasks)}"
            )
        matched.update(found)
    return matched


def _meant_by(pattern: str, tasks: Sequence[str]) -> list[str]:
    """The tasks that a pattern matches. Literal readings are tried first, so that a `?` or `[` in a
    task's own text is not taken for a wildcard."""

    def loose(text: str) -> str:
        return " ".join(text.casefold().split())

    glob = loose(pattern)
    return (
        [task for task in tasks if task == pattern]
        or [task for task in tasks if loose(task) == glob]
        or [task for task in tasks if fnmatchcase(loose(task), glob.replace("[", "[[]"))]
        or [task for task in tasks if fnmatchcase(loose(task), glob)]
    )
