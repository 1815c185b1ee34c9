"""The `dataset.*` keys that every reader takes."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat, field_validator

from calib.base import limits
from calib.base.errors import DamagedDataError, suggest
from calib.base.options import Options
from calib.contracts.conventions import CONVENTIONS

Keys = Annotated[list[str], Field(min_length=1)]


class DatasetOptions(Options):
    locations = frozenset({"path", "revision"})

    path: str | None = None
    revision: str | None = None
    name: str | None = None
    split: str | None = None
    cameras: Keys | Annotated[dict[str, str], Field(min_length=1)] | None = None
    state: Keys | None = None
    action: Keys | None = None
    column_order: Literal["auto", "stored"] | Keys = "auto"
    instruction: str | None = None
    fps: PositiveFloat | None = None
    convention: str | None = None
    orientation: Literal["auto", "stored", "rotate_180", "flip_vertical", "mirror"] = "auto"
    bgr: bool | Keys | None = None
    chunk: Annotated[int, Field(gt=0, le=limits.CHUNK)] | None = None
    on_error: Literal["fail", "skip"] = "fail"

    @property
    def named_cameras(self) -> list[str]:
        """The dataset's cameras that `cameras` names, in either of its forms."""
        return list(self.cameras.values() if isinstance(self.cameras, dict) else self.cameras or ())

    @field_validator("cameras", "state", "action", "bgr", mode="before")
    @classmethod
    def _one_key_is_a_list(cls, value: object) -> object:
        return [value] if type(value) in (str, int) else value

    @field_validator("convention")
    @classmethod
    def _known_convention(cls, name: str | None) -> str | None:
        if name is not None and name not in CONVENTIONS:
            raise ValueError(suggest(name, CONVENTIONS))
        return name

    @field_validator("instruction")
    @classmethod
    def _usable_instruction(cls, text: str | None) -> str | None:
        try:
            limits.require_instruction(text or "")
        except DamagedDataError as error:
            # Not a ValueError, whose message would repeat the whole text.
            raise DamagedDataError(f"dataset.instruction is not valid. {error}") from None
        return text
