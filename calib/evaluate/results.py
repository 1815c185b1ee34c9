"""What either loop returns."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter

from calib.evaluate.deviation import Deviation, DeviationChange
from calib.evaluate.evaluated_policy import Cost
from calib.evaluate.success import Outcome, Success, SuccessChange

Score = TypeVar("Score", Success, Deviation)
Change = TypeVar("Change", SuccessChange, DeviationChange)
Progress = Callable[[Mapping[str, float]], None]
"""A callback that is given the figures so far, as the work goes on."""


@dataclass(frozen=True)
class Measured(Generic[Score]):
    policy: dict[str, Any]
    """The policy's checkpoint, and all else that decides its actions."""
    cost: Cost
    score: Score

    def document(self) -> dict[str, Any]:
        return {**asdict(self.score), **asdict(self.cost), "policy": self.policy}


@dataclass(frozen=True)
class FilmedEpisode:
    """An episode and its film, for the policy and then for the baseline."""

    instruction: str
    films: list[tuple[Outcome, str]]


@dataclass
class Evaluation(Generic[Score, Change]):
    protocol: dict[str, Any]
    policy: Measured[Score]
    baseline: Measured[Score] | None
    comparison: Change | None
    filmed_episodes: list[FilmedEpisode] = field(default_factory=list)

    name: str = ""
    command: str = ""
    warnings: list[str] = field(default_factory=list)
    process_peak_bytes: int | None = None
    files: dict[str, Path] = field(default_factory=dict)

    @property
    def success_rate(self) -> float | None:
        """The rate from 0 to 1, or None on a dataset."""
        return self.policy.score.success_rate

    @property
    def episodes(self) -> int:
        return self.policy.score.episodes

    @property
    def tasks(self) -> Mapping[str, Any]:
        return self.policy.score.tasks

    def document(self) -> dict[str, Any]:
        """What `<name>_evaluation.json` holds."""
        return {
            "name": self.name,
            "loop": "open" if self.success_rate is None else "closed",
            **self.policy.document(),
            "baseline": self.baseline and self.baseline.document(),
            "comparison": self.comparison and asdict(self.comparison),
            "protocol": self.protocol,
            "process_peak_bytes": self.process_peak_bytes,
            "command": self.command,
            "warnings": self.warnings,
        }


ClosedEvaluation = Evaluation[Success, SuccessChange]
OpenEvaluation = Evaluation[Deviation, DeviationChange]


def closed_evaluation(document: Mapping[str, Any]) -> ClosedEvaluation:
    """Read an evaluation back from its `document`, which has no films."""
    cost, success = TypeAdapter(Cost), TypeAdapter(Success)

    def measured(side: Mapping[str, Any]) -> Measured[Success]:
        return Measured(side["policy"], cost.validate_python(side), success.validate_python(side))

    baseline, change = document["baseline"], document["comparison"]
    return Evaluation(
        document["protocol"],
        measured(document),
        measured(baseline) if baseline else None,
        TypeAdapter(SuccessChange).validate_python(change) if change else None,
    )
