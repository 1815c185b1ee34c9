"""The keys in which the published ways of evaluating in LIBERO differ."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from calib.contracts.simulator import SimulatorOptions

Suite = Literal["libero_spatial", "libero_object", "libero_goal", "libero_10", "libero_90"]
Side = Annotated[int, Field(gt=0, le=2048)]


class LiberoOptions(SimulatorOptions):
    locations = frozenset({"assets"})

    suite: Suite = "libero_spatial"
    assets: str | None = None
    suite_steps: dict[Suite, PositiveInt] = Field(default_factory=dict)
    initial_states: bool = True
    wait_steps: NonNegativeInt = 10
    scene_seed: Annotated[NonNegativeInt, Field(lt=2**30)] = 0
    reseed: bool = False
    image_size: Side = 256
    resize_to: Side | None = None
    gripper: Literal["auto", "openx"] = "auto"

    @model_validator(mode="before")
    @classmethod
    def _steps_of_the_suite(cls, values: dict[str, Any]) -> dict[str, Any]:
        limits = values.get("suite_steps")
        if values.get("max_steps") is not None or not isinstance(limits, dict):
            return values
        # An unknown suite gets any limit, so that the error names only the suite.
        limit = limits.get(str(values.get("suite")), max(limits.values(), default=None))
        return values | {"max_steps": limit}
