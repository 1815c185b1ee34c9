"""The `model.*` keys of OpenVLA."""

from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from calib.base.options import Options
from calib.contracts.model import ModelOptions


class OpenVLAOptions(Options):
    locations = ModelOptions.locations

    checkpoint: str | None = "openvla/openvla-7b"
    revision: str | None = None
    layout: Literal["oft", "autoregressive"] = "oft"
    num_images: Annotated[int, Field(ge=1, le=3)] = 2
    chunk: PositiveInt | None = None
    center_crop: bool = False
    pad_tail: bool = False
    proprio: bool | Literal["auto"] = "auto"
    statistics: Literal["auto", "checkpoint", "dataset"] = "auto"
