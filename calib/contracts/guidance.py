"""Real-time chunking: a flow that is guided to go on from the actions that are still being played.

This is the method of Black, Galliker and Levine (2025) as LeRobot runs it, with no gradient through
the network. So it works in any engine.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from calib.base.errors import CalibError, suggest
from calib.contracts.engine import Engine, Flow, Loop
from calib.contracts.observation import checked_values
from calib.contracts.processor import Processor
from calib.contracts.sample import Inputs
from calib.files.arrays import Array

Schedule = Literal["linear", "exp", "ones", "zeros"]
_SCHEDULES: dict[str, Callable[[Array], Array]] = {
    "linear": lambda ramp: ramp,
    "exp": lambda ramp: ramp * np.expm1(ramp) / np.expm1(1),
    "ones": np.ones_like,
    "zeros": np.zeros_like,
}


@dataclass(frozen=True)
class Overlap:
    """The start of a new chunk, as the previous chunk planned it."""

    actions: Array
    """[steps, action width] in real units, as `act` gave them. The first is for the moment of the
    new observation."""
    delay: int = 0
    """How many of them the robot will have played when the answer comes. They count in full."""
    schedule: Schedule = "linear"
    """How much the others count: less and less (`linear`, `exp`), in full, or not at all."""
    max_weight: float = 10
    """The most that the guidance weight may be. It never exceeds the number of flow steps."""

    def __post_init__(self) -> None:
        if self.schedule not in _SCHEDULES:
            hint = suggest(str(self.schedule), _SCHEDULES)
            raise CalibError(f"An overlap has no schedule '{self.schedule}'. {hint}")
        if not (isinstance(self.delay, int | np.integer) and self.delay >= 0):
            raise CalibError(f"An overlap's delay is {self.delay}. Give a count of steps, from 0.")
        if not self.max_weight > 0:
            raise CalibError(f"An overlap's max_weight is {self.max_weight}. Give more than 0.")

    def weights(self, chunk: int) -> Array:
        """How much each of a chunk's actions is held to the previous plan."""
        end = min(len(self.actions), chunk)
        start = min(self.delay, end)
        fading = _SCHEDULES[self.schedule](np.linspace(1, 0, end - start + 2)[1:-1])
        return np.concatenate([np.ones(start), fading, np.zeros(chunk - end)])


@dataclass(frozen=True, kw_only=True)
class GuidedFlow(Flow):
    """Each step also moves the actions by the error of the end that its velocity points to."""

    target: Any
    """[rows, columns] of the noise's shape, as the network would answer."""
    weights: Any
    """[rows, 1]."""
    max_weight: float

    def advance(self, context: Mapping[str, Any], output: Mapping[str, Any], step: int) -> Any:
        steps = len(self.times)
        done, left = step / steps, 1 - step / steps
        end = context["actions"] + self.direction * left * output["velocity"]
        weight = (done**2 + left**2) / (done * left) if step else np.inf
        # A weight equal to the number of steps removes the whole error, and any more overshoots.
        share = min(weight, self.max_weight, steps) / steps
        plain = super().advance(context, output, step)["actions"]
        return {"actions": plain + share * self.weights * (self.target - end)}


def guided(
    engine: Engine[Any], processor: Processor, inputs: Inputs, state: Any, overlap: Overlap
) -> Loop:
    """The engine's loop for these inputs, held to the overlap. `state` is the raw one, from which
    relative actions are measured anew."""
    flow, shape = engine.loop(inputs.sample), processor.noise_shape
    if not (isinstance(flow, Flow) and shape):
        raise CalibError(
            f"{engine.label} has no flow to guide, so it cannot go on from a previous chunk. "
            "Leave out the overlap."
        )
    if not len(overlap.actions):
        return flow
    given = checked_values(
        overlap.actions, (len(overlap.actions), processor.action_width), "overlap"
    )
    # Some statistics differ from step to step, so a whole chunk is scaled.
    whole = given[np.minimum(np.arange(processor.chunk), len(given) - 1)]
    target, weights = np.zeros(shape, np.float32), np.zeros((shape[0], 1), np.float32)
    target[: len(whole), : whole.shape[1]] = processor.as_answer(whole, np.asarray(state, "f4"))
    weights[: len(whole), 0] = overlap.weights(len(whole))
    tensors = engine.tensors({"target": target, "weights": weights})
    return GuidedFlow(flow.times, flow.direction, **tensors, max_weight=overlap.max_weight)
