"""The keys of `calib evaluate`."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from calib.base.options import ONE_IS_A_LIST
from calib.job.command import CommandSettings


class EvaluateSettings(CommandSettings):
    """Each group is a plugin's keys, `plugin` among them. One of the two loops has its groups."""

    model: dict[str, Any]
    simulator: dict[str, Any] | None = None
    dataset: dict[str, Any] | None = None
    sampler: dict[str, Any] = Field(default_factory=lambda: {"plugin": "stratified"})
    baseline: str | None = "auto"
    baseline_model: str = "auto"
    baseline_options: dict[str, Any] | None = None
    margin: Annotated[float, Field(gt=0, lt=1)] = 0.05
    grippers: Annotated[list[NonNegativeInt], ONE_IS_A_LIST] | None = None
    include_calibration: bool = False
    seed: Annotated[NonNegativeInt, Field(lt=2**63)] = 0
    batch_size: PositiveInt | Literal["auto"] = "auto"
    unpack: bool = False
    reuse: bool = True
    output_dir: str | None = None
    overwrite: bool = False
