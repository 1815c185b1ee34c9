"""A job's settings, as typed objects. Each group stays a dictionary until its plugin reads it."""

from typing import Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from calib.base.options import Count, Name, Options
from calib.job.command import CommandSettings


class DatasetPart(Options):
    """One dataset of a job, and how many episodes it contributes to a mixture."""

    dataset: dict[str, Any]
    episodes: Count | None = None


class Settings(CommandSettings):
    model: dict[str, Any]
    parts: list[DatasetPart]
    sampler: dict[str, Any]
    format: dict[str, Any]
    executor: dict[str, Any]
    name: Name
    output_dir: str | None = None
    seed: NonNegativeInt = 42
    content: Literal["embeddings", "observations"] = "embeddings"
    targets_only: bool = False
    dry_run: bool = False
    overwrite: bool = False
    batch_size: PositiveInt | Literal["auto"] = "auto"

    command: str = ""
    """A command line that makes the same set."""
    recorded: dict[str, Any] = Field(default_factory=dict)
    """The keys that affect the data, as the set and W&B record them."""
    sweep: str | None = None
