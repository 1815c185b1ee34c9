"""The robot that a flow-matching policy was trained for, and a dataset's fit to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signals
from calib.contracts.model import Feed, Moment
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.plugins.models.common.needs import named_cameras, require_width
from calib.plugins.models.common.normalization import Normalizer
from calib.plugins.models.common.statistics import dataset_statistics

StatisticsSource = Literal["auto", "checkpoint", "dataset"]
Signal = Literal["state", "action"]


@dataclass(frozen=True)
class Robot:
    cameras: Sequence[str]
    state_keys: Mapping[str, int]
    """The width of each key, in the order that they are joined in."""
    action_keys: Mapping[str, int]
    state: Normalizer
    action: Normalizer
    renames: Mapping[str, str] = field(default_factory=dict)

    def keys(self, signal: Signal) -> Mapping[str, int]:
        return self.state_keys if signal == "state" else self.action_keys

    def targets(self, chunk: Array, is_pad: Array) -> Sample:
        """The normalised chunk of actions, and how to get back to real units."""
        units = self.action.units(chunk.shape[1])
        return {"actions": self.action(chunk), "action_is_pad": is_pad, "action_units": units}


class RobotFeed(Feed):
    """Gives the state and actions as stored, with their columns in the checkpoint's order."""

    def __init__(
        self,
        dataset: Dataset,
        robot: Robot,
        statistics: StatisticsSource,
        *,
        chunk: int,
        max_width: int,
        optional_cameras: bool,
    ) -> None:
        cameras = named_cameras(dataset, robot.cameras, robot.renames, optional=optional_cameras)
        super().__init__(dataset, cameras)
        self.robot, self.chunk = robot, chunk
        example = dataset.example()
        self.has_actions = example.action is not None
        signals: list[Signal] = ["state", "action"] if self.has_actions else ["state"]
        # With its own statistics, a dataset of any width fits, as it does when fine-tuning.
        self._widths = {
            signal: None if statistics == "dataset" else sum(robot.keys(signal).values())
            for signal in signals
        }
        self._orders = {signal: self._order(signal) for signal in signals}
        for signal in signals:
            if self.values(example, signal).shape[1] > max_width:
                require_width(dataset, signal, self.values(example, signal), max_width)
            normalizer = self._normalizer(signal, statistics)
            self.robot = replace(self.robot, **{signal: normalizer})  # type: ignore[arg-type]
            self.choices[f"{signal}_normalization"] = normalizer.recorded()
        self.layout = {"chunk": chunk} | {
            f"{signal}_width": self.values(example, signal).shape[1] if signal in signals else None
            for signal in ("state", "action")
        }

    def values(self, signals: Signals, signal: Signal) -> Array:
        hint = ", or scale another robot's by model.statistics=dataset"
        width = self._widths.get(signal)
        values = require_width(self.dataset, signal, getattr(signals, signal), width, hint)
        return values[:, self._orders.get(signal, slice(None))]

    def state(self, moment: Moment) -> Array:
        return np.asarray(self.values(moment.signals, "state")[moment.row])

    def actions(self, moment: Moment, count: int | None = None) -> tuple[Array, Array]:
        """The next actions, the last one repeated past the end, and which are such repeats."""
        actions = self.values(moment.signals, "action")
        rows = moment.row + np.arange(count or self.chunk)
        return actions[np.minimum(rows, len(actions) - 1)], rows >= len(actions)

    def _order(self, signal: Signal) -> list[int] | slice:
        stored, wanted = self.dataset.columns(signal), self.robot.keys(signal)
        if stored != wanted or getattr(self.dataset.options, signal):
            return slice(None)
        starts = dict(zip(stored, np.cumsum([0, *stored.values()]).tolist(), strict=False))
        return [starts[key] + column for key, width in wanted.items() for column in range(width)]

    def _normalizer(self, signal: Signal, source: StatisticsSource) -> Normalizer:
        normalizer: Normalizer = getattr(self.robot, signal)
        if normalizer.is_complete and source != "dataset":
            self.choices[f"{signal}_statistics"] = "checkpoint"
            return normalizer
        missing = f"The checkpoint has no {normalizer.mode} statistics for the {signal}"
        if source == "checkpoint":
            raise CalibError(f"{missing}. Use the dataset's with model.statistics=dataset.")
        if source == "auto":
            warn(f"{missing}, so those of {self.dataset.name} are computed and used.")
        self.choices[f"{signal}_statistics"] = "dataset"
        computed = dataset_statistics(
            self.dataset,
            f"{signal} in the order {self._orders[signal]}",
            lambda signals: {signal: self.values(signals, signal)},
        )
        return replace(normalizer, statistics=computed[signal])


def padded(values: Array, width: int) -> Array:
    """Zeros appended to the last axis."""
    return np.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, width - values.shape[-1])])
