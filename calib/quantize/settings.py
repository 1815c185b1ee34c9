"""The keys of `calib quantize`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    ValidationInfo,
    field_validator,
)

from calib.base.errors import CalibError
from calib.base.options import Name, Options
from calib.base.runtime import DType
from calib.contracts.sample import Attention
from calib.contracts.tensor_index import Part as PolicyPart
from calib.job.settings import Part
from calib.tracking.options import TrackingOptions

EXPORT = "EXPORT"
_IN_PLACE_OF_TYPE = ("bits", "size", "recipe")
_FOR_POLICIES = ("datasets", "simulator", "parts", "table", "dry_run", *_IN_PLACE_OF_TYPE)
_FOR_EMBEDDINGS = ("feed", "gguf", "llama_cpp", "checkpoint", "base", "attention")


class QuantizeSettings(Options):
    model: dict[str, Any] = Field(default_factory=lambda: {"plugin": "auto"})
    datasets: list[Part] = Field(default_factory=list)
    sampler: dict[str, Any] = Field(default_factory=lambda: {"plugin": "stratified"})
    simulator: dict[str, Any] | None = None
    holdout_frames: NonNegativeInt = 64
    bits: Annotated[float, Field(gt=0, le=32)] | None = None
    size: Annotated[ByteSize, Field(gt=0)] | None = None
    recipe: Annotated[str, Field(min_length=1)] | None = None
    table: str | None = None
    parts: Annotated[list[PolicyPart], Field(min_length=1)] | None = None
    target: list[str] = Field(default_factory=list)
    seed: NonNegativeInt = 42
    dtype: Literal["auto", DType] = "auto"
    dry_run: bool = False

    set: str | None = None
    holdout: str | None = None
    type: str | None = "Q4_0"
    method: Literal["auto", "action", "compensated", "imatrix", "plain"] = "auto"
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

    @field_validator("parts", "target", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object, info: ValidationInfo) -> object:
        if info.field_name == "target" and value in (None, "none", ["none"]):
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("type", "table")
    @classmethod
    def _in_capitals(cls, name: str | None) -> str | None:
        if name is not None and not name.replace("_", "").isalnum():
            raise ValueError("give a type of ggml, such as Q4_0")
        return name and name.upper()

    @property
    def uses_imatrix(self) -> bool:
        return self.type is None or (self.type != EXPORT and self.method != "plain")

    @property
    def in_place_of_type(self) -> list[str]:
        return [key for key in _IN_PLACE_OF_TYPE if getattr(self, key) is not None]

    def label_for_policy(self) -> str:
        """What is asked for, in a word. Also refuses the keys that a whole policy would ignore."""
        if key := self._first_changed(_FOR_EMBEDDINGS):
            fix = f"Write model.{key}." if key in ("checkpoint", "base") else "Leave it out."
            raise CalibError(f"{key}= is for a set of embeddings, not for a whole policy. {fix}")
        given = self.in_place_of_type
        given += ["type"] if self.type and self._first_changed(("type",)) else []
        if len(given) > 1:
            raise CalibError(f"{given[0]}= and {given[1]}= both choose the types. Give only one.")
        if self.recipe and self.parts:
            raise CalibError("A recipe names its own matrices. Leave out parts=.")
        if self.in_place_of_type:
            size = self.size and f"{self.size / 1e6:g}MB"
            return f"{self.bits:g}bits" if self.bits else size or "recipe"
        if self.type in (None, EXPORT):
            raise CalibError("A whole policy needs a type, such as type=Q4_0. BF16 rounds nothing.")
        return str(self.type)

    def for_embeddings(self) -> Self:
        """With that route's default method. Refuses the keys that it would ignore."""
        others = [f"target={name}" for name in self.target if name != "llama_cpp"]
        others += ["method=action"] if self.method == "action" else []
        others += ["model.checkpoint"] if self.model.get("checkpoint") else []
        if key := next(iter(others), self._first_changed(_FOR_POLICIES)):
            raise CalibError(
                f"{key.replace('datasets', 'dataset')} is for a whole policy, and {self.set} holds "
                "only its language model's rows. Give model.checkpoint= and dataset.path= in place "
                "of set=, or leave that out."
            )
        return self.model_copy(update={"method": "compensated"}) if self.method == "auto" else self

    def _first_changed(self, keys: tuple[str, ...]) -> str | None:
        defaults = type(self)()
        return next((key for key in keys if getattr(self, key) != getattr(defaults, key)), None)
