"""The keys of `calib quantize`."""

from typing import Literal

from pydantic import PositiveFloat, field_validator

from calib.base.options import Name, Options
from calib.contracts.sample import Attention
from calib.tracking.options import TrackingOptions

EXPORT = "EXPORT"


class QuantizeSettings(Options):
    set: str | None = None
    holdout: str | None = None
    type: str | None = "Q4_0"
    method: Literal["compensated", "imatrix", "plain"] = "compensated"
    feed: Literal["quantized", "original"] = "quantized"
    damping: PositiveFloat = 0.02
    gguf: str | None = None
    llama_cpp: str | None = None
    checkpoint: str | None = None
    base: str | None = None
    attention: Attention | None = None
    device: str = "auto"
    name: Name | None = None
    output_dir: str | None = None
    cache_dir: str | None = None
    overwrite: bool = False
    wandb: TrackingOptions = TrackingOptions()

    @field_validator("type")
    @classmethod
    def _in_capitals(cls, name: str | None) -> str | None:
        if name is not None and not name.replace("_", "").isalnum():
            raise ValueError("give a preset of llama-quantize, such as Q4_0 or Q4_K_M")
        return name and name.upper()

    @property
    def uses_imatrix(self) -> bool:
        return self.type is None or (self.type != EXPORT and self.method != "plain")
