"""The keys of `calib quantize`."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    ByteSize,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from calib.base.errors import CalibError
from calib.base.paths import user_path
from calib.base.runtime import DType
from calib.contracts.sample import Attention
from calib.contracts.tensor_index import Part as PolicyPart
from calib.files.cache import cache_folder
from calib.files.compact import W8A8
from calib.job.command import CommandSettings
from calib.job.settings import DatasetPart
from calib.quantize.rounder import Rounder

EXPORT = "EXPORT"
BY_LLAMA_QUANTIZE = ("plain", "imatrix")
"""For a set of embeddings, these methods are llama-quantize's own work."""
_IN_PLACE_OF_TYPE = ("bits", "size", "recipe")
_FOR_POLICIES = (
    *("model", "dataset", "sampler", "simulator", "holdout_frames", "parts", "table"),
    *("seed", "batch_size", "dry_run", "wandb.artifact", *_IN_PLACE_OF_TYPE),
)
_FOR_EMBEDDINGS = ("feed", "gguf", "llama_cpp", "checkpoint", "base", "attention")
_SIZE = re.compile(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*")


class QuantizeSettings(CommandSettings):
    model: dict[str, Any] = Field(default_factory=lambda: {"plugin": "auto"})
    datasets: list[DatasetPart] = Field(default_factory=list)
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
    batch_size: PositiveInt | Literal["auto"] = "auto"
    dry_run: bool = False

    set: str | None = None
    holdout: str | None = None
    type: str | None = Field(default="auto", validate_default=True)
    method: dict[str, Any] = Field(default_factory=lambda: {"plugin": "auto"})
    method_object: Any = Field(default=None, exclude=True)
    """A method that was given in Python, in place of a plugin."""
    feed: Literal["quantized", "original"] = "quantized"
    damping: PositiveFloat = 0.02
    gguf: str | None = None
    llama_cpp: str | None = None
    checkpoint: str | None = None
    base: str | None = None
    attention: Attention | None = None
    output_dir: str | None = None
    cache_dir: str | None = None
    overwrite: bool = False
    typed: frozenset[str] = frozenset()
    """The keys that the user gave a value, even if that is the default one."""

    @field_validator("parts", "target", mode="before")
    @classmethod
    def _one_is_a_list(cls, value: object, info: ValidationInfo) -> object:
        if info.field_name == "target" and value in (None, "none", ["none"]):
            return []
        return [value] if isinstance(value, str) else value

    @field_validator("method", mode="before")
    @classmethod
    def _a_name_is_a_plugin(cls, value: object) -> object:
        return {"plugin": value} if isinstance(value, str) else value

    @field_validator("type", "table")
    @classmethod
    def _in_capitals(cls, name: str | None) -> str | None:
        if name is not None and not name.replace("_", "").isalnum():
            raise ValueError("give a type, such as Q4_0 or W8A8")
        return name and name.upper()

    @field_validator("type")
    @classmethod
    def _usual_type(cls, name: str | None, info: ValidationInfo) -> str | None:
        """People export to ONNX for speed, and only W8A8 gives that."""
        has_budget = any(info.data.get(key) for key in _IN_PLACE_OF_TYPE)
        is_for_speed = "onnx" in info.data.get("target", ()) and not has_budget
        return name if name != "AUTO" else W8A8 if is_for_speed else "Q4_0"

    @field_validator("size", mode="before")
    @classmethod
    def _is_one_number(cls, value: object) -> object:
        """pydantic would read the number that the text begins with, and drop the rest."""
        if isinstance(value, str) and not _SIZE.fullmatch(value):
            raise ValueError("give a number with no comma, and a unit, such as 1.5GB or 1500MB")
        return value

    @property
    def rounder(self) -> Rounder:
        """The method. For a set of embeddings, `for_embeddings` settles the default first."""
        if self.method_object is not None:
            return Rounder.given(self.method_object, self.seed)
        usual = {"plugin": "action"} if self.method["plugin"] == "auto" else {}
        return Rounder.registered(self.method | usual, self.seed)

    @property
    def cache(self) -> Path:
        return user_path(self.cache_dir or cache_folder() / "quantize")

    @property
    def report_dtype(self) -> DType:
        return "float32" if self.dtype == "auto" else self.dtype

    @property
    def builds_holdout(self) -> bool:
        return bool(self.datasets and self.holdout_frames and not self.holdout)

    @property
    def uses_imatrix(self) -> bool:
        return self.type is None or (self.type != EXPORT and self.rounder.name != "plain")

    @property
    def in_place_of_type(self) -> list[str]:
        return [key for key in _IN_PLACE_OF_TYPE if getattr(self, key) is not None]

    def label_for_policy(self) -> str:
        """The type or the budget in one word, for the result's name."""
        if not self.in_place_of_type:
            return str(self.type)
        size = self.size and f"{self.size / 1e6:g}MB"
        return f"{self.bits:g}bits" if self.bits else size or "recipe"

    def check_for_policy(self, in_sweep: bool) -> None:
        """Refuse the keys that a whole policy would ignore."""
        if key := self._first_given(*_FOR_EMBEDDINGS):
            fix = f"Write model.{key}." if key in ("checkpoint", "base") else "Leave it out."
            raise CalibError(f"{key}= is for a set of embeddings, not for a whole policy. {fix}")
        given = [*self.in_place_of_type, *filter(None, [self.type and self._first_given("type")])]
        if len(given) > 1:
            raise CalibError(f"{given[0]}= and {given[1]}= both choose the types. Give only one.")
        if self.recipe and self.parts:
            raise CalibError("A recipe names its own matrices. Leave out parts=.")
        if self.type in (None, EXPORT) and not self.in_place_of_type:
            raise CalibError("A whole policy needs a type, such as type=Q4_0. BF16 rounds nothing.")
        if in_sweep:  # A key that does nothing in this job may be meant for another.
            return
        if "hessian" not in self.rounder.needs:
            self._refuse(f"with method={self.rounder.name}", "damping")
        if self.holdout_frames and not self.builds_holdout and (self.holdout or self.set):
            self._refuse("with holdout=" if self.holdout else "without a dataset", "holdout_frames")
        if self.set and not self.builds_holdout:
            self._refuse("with set=, unless a holdout is built from it", "dataset", "sampler")
        if self.set:
            self._refuse("with set=, which holds the frames", "sampler.frames")
        if self.builds_holdout and (self.set or self.sampler.get("part") != "calibration"):
            self._refuse("unless holdout_frames=0, as the holdout takes one part", "sampler.part")

    def for_embeddings(self, in_sweep: bool) -> Self:
        """Refuse the keys that a set of embeddings would ignore, and settle its default method."""
        others = [f"target={name}" for name in self.target if name != "llama_cpp"]
        is_auto = self.method["plugin"] == "auto"
        usual = {"method": self.method | {"plugin": "compensated"}} if is_auto else {}
        settled = self.model_copy(update=usual)
        method = settled.rounder
        if method.needs_gradients or not method.needs <= {"energy", "hessian"}:
            others.append(f"method={method.name}")
        if key := next(iter(others), self._first_given(*_FOR_POLICIES)):
            raise CalibError(
                f"{key} is for a whole policy, and {self.set} holds only its language model's "
                "input. Leave it out, or give model.checkpoint= and dataset.path= instead of set=."
            )
        if not in_sweep:
            if self.type in (None, EXPORT):
                why = f"with type={(self.type or 'null').lower()}, which rounds nothing"
                self._refuse(why, "holdout", "method", "feed", "damping", "dtype")
            if self.type is None:
                self._refuse("with type=null, which makes only the importance matrix", "gguf")
            if method.name in BY_LLAMA_QUANTIZE:
                self._refuse(f"with method={method.name}", "feed", "dtype")
            if "hessian" not in method.needs:
                self._refuse(f"with method={method.name}", "damping")
        return settled

    def _refuse(self, why: str, *keys: str) -> None:
        if key := self._first_given(*keys):
            raise CalibError(f"{key} has no effect {why}. Leave it out.")

    def _first_given(self, *keys: str) -> str | None:
        """The first of these keys, or of the keys in these groups, that the user gave."""
        defaults = type(self)()
        changed = [
            key
            for key, value in self
            if value != getattr(defaults, key) and key not in ("model", "sampler")
        ]
        changed += ["dataset"] if self.datasets else []
        changed += ["model.checkpoint"] if self.model.get("checkpoint") else []
        given = [*sorted(self.typed), *changed]
        return next((g for key in keys for g in given if f"{g}.".startswith(f"{key}.")), None)
