"""The keys of `calib serve`, but for `api_key`: settings are logged, so they never hold it."""

from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from calib.base import limits
from calib.base.errors import suggest
from calib.base.options import ONE_IS_A_LIST
from calib.contracts.conventions import CONVENTIONS, Convention
from calib.job.command import CommandSettings

Text = Annotated[str, Field(pattern=r"\S", max_length=limits.INSTRUCTION)]
AS_TRAINED = "as_trained"
"""The `convention` of a robot that takes the policy's gripper values as they are."""


class ServeSettings(CommandSettings):
    model: dict[str, Any] = Field(default_factory=lambda: {"plugin": "auto"})
    protocol: Literal["openpi", "openvla"] = "openpi"
    host: Text = "127.0.0.1"
    port: Annotated[int, Field(ge=0, lt=2**16)] = 8000
    allow_keyless: bool = False
    allowed_hosts: Annotated[list[Text], ONE_IS_A_LIST] | None = None
    max_clients: Annotated[int, Field(gt=0, le=512)] = 32
    max_message_mb: Annotated[float, Field(ge=0.001, le=2000)] = 32
    cameras: dict[str, Text] | None = None
    state: Annotated[list[Text], Field(min_length=1), ONE_IS_A_LIST] | None = None
    prompt_key: Text | None = None
    prompt: Text | None = None
    keep_bars: bool = False
    allow_black_images: bool = False
    actions_per_chunk: PositiveInt | None = None
    convention: str | None = None
    metadata: dict[str, JsonValue] | None = None
    record: Text | None = None
    idle_seconds: Annotated[PositiveFloat, Field(le=86_400)] = 10
    seed: NonNegativeInt = 0
    unpack: bool = False

    @property
    def max_message_bytes(self) -> int:
        return round(self.max_message_mb * 1e6)

    @property
    def most_values(self) -> int:
        """How many values a request may hold outside arrays. Each takes about 64 bytes decoded."""
        return max(1000, self.max_message_bytes // 64)

    @property
    def robots_convention(self) -> Convention | None:
        """The gripper convention that actions are converted to, if any."""
        return CONVENTIONS.get(self.convention or AS_TRAINED)

    @field_validator("convention")
    @classmethod
    def _known_convention(cls, name: str | None) -> str | None:
        if name is not None and name not in (known := (*CONVENTIONS, AS_TRAINED)):
            raise ValueError(suggest(name, known))
        return name
