"""The keys that every command has."""

from typing import Annotated, Literal

from pydantic import Field

from calib.base import limits
from calib.base.options import Name, Options
from calib.base.runtime import DType
from calib.tracking.runs import TrackingOptions


class CommandSettings(Options):
    device: str = "auto"
    dtype: DType | Literal["auto"] = "auto"
    threads: Annotated[int, Field(ge=1, le=limits.THREADS)] | None = None
    name: Name | None = None
    wandb: TrackingOptions = TrackingOptions()
