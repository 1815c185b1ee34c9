"""Choosing episodes by task or by number: the keys that every sampler has."""

import re
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from inspect import get_annotations
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, model_validator

from calib.base.errors import CalibError, shortlist
from calib.base.options import Options
from calib.contracts.episodes import Episode

_SPAN = re.compile(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", re.ASCII)
_TASKS_SHOWN = 40


def _listed(value: object) -> object:
    return [value] if isinstance(value, str | int | float) else value


def _span(item: object) -> range:
    found = _SPAN.fullmatch(str(item))
    if not found or int(found[1]) > int(found[2] or found[1]):
        raise ValueError("give numbers from 0 and ranges that include both ends, as in [3,7,10-19]")
    return range(int(found[1]), int(found[2] or found[1]) + 1)


def _spans(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple | range) else str(value).split(",")
    return [f"{s.start}-{s[-1]}" if s[-1] > s.start else f"{s.start}" for s in map(_span, items)]


Texts = Annotated[list[str], BeforeValidator(_listed)]


class EpisodeFilter(Options):
    """An episode's task is its first instruction, and its number is its place in its dataset."""

    tasks: Annotated[Texts, Field(min_length=1)] | None = None
    exclude_tasks: Texts | None = None
    only_episodes: Annotated[list[str], BeforeValidator(_spans), Field(min_length=1)] | None = None

    _ADDED_LATER: ClassVar[tuple[str, ...]] = ("tasks", "exclude_tasks", "only_episodes", "frames")

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, values: dict[str, Any]) -> dict[str, Any]:
        """A plugin's YAML inherits these keys as null, whether or not its options expect that."""
        return {k: v for k, v in values.items() if v is not None or k not in cls._ADDED_LATER}

    def identity(self) -> dict[str, Any]:
        found = super().identity()
        return {k: v for k, v in found.items() if v is not None or k not in self._ADDED_LATER}

    @classmethod
    def of(cls, options: Options) -> Self:
        """These keys of a sampler's options. One that a plugin declares itself is the plugin's."""

        def is_ours(key: str) -> bool:
            owners = (base for base in type(options).__mro__ if key in get_annotations(base))
            return next(owners, None) in cls.__mro__

        keys = filter(is_ours, cls.model_fields)
        return cls.model_construct(**{key: getattr(options, key) for key in keys})

    def given(self) -> str:
        """The filters in use, for a message; empty if there is none."""
        keys = (key for key in EpisodeFilter.model_fields if getattr(self, key))
        return " and ".join(f"sampler.{key}" for key in keys)

    def passing(self, datasets: Sequence[Sequence[Episode]]) -> list[set[int]]:
        """The numbers of each dataset's episodes that pass. What matches nothing is an error."""
        known = sorted({episode.task for episodes in datasets for episode in episodes})
        wanted = _matching("tasks", self.tasks, known) if self.tasks else set(known)
        wanted -= _matching("exclude_tasks", self.exclude_tasks or (), known)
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


def _matching(key: str, patterns: Sequence[str], tasks: Sequence[str]) -> set[str]:
    matched: set[str] = set()
    for pattern in patterns:
        if not (found := meant_by(pattern, tasks)):
            raise CalibError(
                f"{pattern!r} of sampler.{key} matches no task. Give a whole text or a pattern "
                f"such as '*drawer*', and several as [a,b]. {name_tasks(tasks)}"
            )
        matched.update(found)
    return matched


def meant_by(pattern: str, tasks: Sequence[str]) -> list[str]:
    """The most literal reading that matches, so that a task's own `?` or `[` is no wildcard."""

    def loose(text: str) -> str:
        return " ".join(text.casefold().split())

    glob = loose(pattern)
    return (
        [task for task in tasks if task == pattern]
        or [task for task in tasks if loose(task) == glob]
        or [task for task in tasks if fnmatchcase(loose(task), glob.replace("[", "[[]"))]
        or [task for task in tasks if fnmatchcase(loose(task), glob)]
    )
