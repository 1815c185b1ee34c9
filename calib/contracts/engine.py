"""The engine contract: what runs a network's three stages, and the one loop over its steps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np

from calib.contracts.sample import Inputs, Sample
from calib.files.arrays import Array

T = TypeVar("T")
"""An engine's own kind of tensor. A loop may only do arithmetic on it."""


@dataclass(frozen=True)
class Loop:
    """Says how often a network's `step` runs, and what is carried from one step to the next.

    As it is, this takes what each step gives for the result, which suits a head that runs once.
    """

    times: Sequence[float] = (0.0,)
    """The time of each step. `prefill` gets them all, as `times`."""

    def advance(self, context: Mapping[str, Any], output: Mapping[str, Any], step: int) -> Any:
        """The tensors that follow from a step's output, by their names."""
        return output


@dataclass(frozen=True)
class Flow(Loop):
    """Euler's method, from the noise along each step's `velocity` to the actions."""

    direction: int = -1
    """It is -1 if the time falls on the way from the noise to the actions, and 1 if it rises."""

    @classmethod
    def falling(cls, steps: int) -> Self:
        """The usual flow, with the noise at time 1 and the actions at time 0."""
        return cls([1 - step / steps for step in range(steps)])

    def advance(self, context: Mapping[str, Any], output: Mapping[str, Any], step: int) -> Any:
        steps = self.direction * len(self.times)
        return {"actions": context["actions"] + output["velocity"] / steps}


class Engine(ABC, Generic[T]):
    """Runs a network. Each stage takes and gives tensors by name, with the batch's axis first."""

    label: str
    """Where the weights came from, for messages."""
    most_together: int | None = None
    """How many samples a batch may have, if there is a limit."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The memory that its weights take."""

    @abstractmethod
    def loop(self, sample: Sample) -> Loop: ...

    @abstractmethod
    def tensors(self, arrays: Mapping[str, Array]) -> dict[str, T]: ...

    @abstractmethod
    def array(self, tensor: T) -> Array: ...

    @abstractmethod
    def acting(self) -> AbstractContextManager[None]:
        """The settings under which the stages run for a robot, such as the number of threads."""

    def wait(self) -> None:
        """Return once the device has done all that it was given, so that a stage can be timed."""
        return

    @abstractmethod
    def embed(self, inputs: Mapping[str, T]) -> dict[str, T]: ...

    @abstractmethod
    def prefill(self, inputs: Mapping[str, T]) -> dict[str, T]: ...

    @abstractmethod
    def step(self, context: Mapping[str, T]) -> dict[str, T]: ...

    def batched(self, batch: Sequence[Inputs]) -> dict[str, T]:
        """The tensors of samples whose shapes are equal."""
        arrays = [inputs.arrays() for inputs in batch]
        return self.tensors({name: np.stack([one[name] for one in arrays]) for name in arrays[0]})


def run(engine: Engine[T], loop: Loop, inputs: Mapping[str, T]) -> dict[str, T]:
    """The whole forward pass. The answer is in the result's `actions`, `values` or `logits`.

    Inputs that have `inputs_embeds`, as a stored set does, start at `prefill`.
    """
    inputs = {**inputs, **engine.tensors({"times": np.array(loop.times, np.float32)})}
    context = engine.prefill(inputs if "inputs_embeds" in inputs else inputs | engine.embed(inputs))
    if "noise" in inputs:
        context["actions"] = inputs["noise"]
    latest: Mapping[str, T] = {}
    for step in range(len(loop.times)):
        output = engine.step(context | engine.tensors({"step": np.array([step])}))
        latest = loop.advance(context, output, step)
        context = {name: latest.get(name, tensor) for name, tensor in context.items()}
    return {**context, **latest}


def answers(
    engine: Engine[T], batch: Sequence[Inputs], names: Sequence[str], loop: Loop | None = None
) -> list[dict[str, T]]:
    """For each sample, those of the named tensors that the forward pass gives."""

    def answer(group: list[Inputs]) -> dict[str, T]:
        result = run(engine, loop or engine.loop(group[0].sample), engine.batched(group))
        return {name: result[name] for name in names if name in result}

    return in_groups(batch, answer, engine.most_together)


def in_groups(
    batch: Sequence[Inputs],
    compute: Callable[[list[Inputs]], Mapping[str, Any]],
    most: int | None = None,
) -> list[dict[str, Any]]:
    """Call `compute` on each group of equal shapes, and give each sample its part of the result."""
    found = {}
    most = most or len(batch)
    for numbers in (own[n : n + most] for own in alike(batch) for n in range(0, len(own), most)):
        result = compute([batch[number] for number in numbers])
        for place, number in enumerate(numbers):
            found[number] = {name: tensor[place] for name, tensor in result.items()}
    return [found[number] for number in range(len(batch))]


def alike(batch: Iterable[Inputs]) -> list[list[int]]:
    """The samples' numbers in groups of equal shapes, which can run together with no padding."""
    groups: dict[object, list[int]] = {}
    for number, inputs in enumerate(batch):
        shapes = frozenset((name, np.shape(array)) for name, array in inputs.sample.items())
        groups.setdefault((shapes, *(p.shape for p in inputs.pictures)), []).append(number)
    return list(groups.values())
