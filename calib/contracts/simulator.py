"""The simulator contract: a list of tasks, and for each a world that is reset, seen and stepped."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from calib.base.options import Options, Plugin
from calib.contracts.conventions import Convention
from calib.contracts.filters import Texts
from calib.files.arrays import Array


class SimulatorOptions(Options):
    tasks: Annotated[Texts, Field(min_length=1)] | None = None
    episodes: Annotated[int, Field(gt=0, le=100_000)] = 10
    first_seed: Annotated[NonNegativeInt, Field(lt=2**31)] = 0
    max_steps: PositiveInt = 160
    actions_per_chunk: PositiveInt | Literal["checkpoint"] | None = None
    instructions: dict[str, str] | None = None
    cameras: dict[str, str] | None = None
    blank_images: bool = False
    model_options: dict[str, Any] | None = None
    """Defaults for the policy's options. Those that it lacks, or that the user sets, are
    ignored."""


class Environment(ABC):
    """One copy of a task's world. Several are alive at once, and each plays many episodes."""

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start an episode that depends on the seed alone, not on those played before."""

    @abstractmethod
    def image(self, camera: str) -> Array:
        """The view as uint8 [H, W, 3], oriented as policies see it. It is asked for once a
        chunk."""

    @abstractmethod
    def state(self) -> Array:
        """The robot's proprioceptive state, in the units of the training data."""

    @abstractmethod
    def step(self, action: Array) -> bool:
        """Carry out one action, which is not clipped, and say whether the task is now done."""

    def close(self) -> None:
        return


class Simulator(Plugin, ABC):
    """Building a simulator only checks its options. Worlds and renderers are made in `open`."""

    options: SimulatorOptions
    cameras: Sequence[str]
    state_width: int
    action_width: int
    convention: Convention | None = None
    """What its gripper commands mean. Set this if policies may be trained on another range."""
    gripper_advice: ClassVar[str] = "Use a policy that was trained for this robot."
    """What to do about a policy whose gripper values do not fit that convention."""
    packages: ClassVar[Sequence[str]] = ()
    """The installed distributions whose versions can change how an episode ends."""

    @abstractmethod
    def tasks(self) -> Mapping[str, str | None]:
        """Every task, with its instruction if one is known."""

    @abstractmethod
    def open(self, task: str) -> Environment: ...

    def describe(self) -> dict[str, str]:
        """What else can change an episode besides the options and `packages`, such as the
        renderer."""
        return {}
