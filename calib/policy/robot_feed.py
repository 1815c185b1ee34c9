"""Feeds a flow-matching policy: state and actions as stored, in the checkpoint's column order."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
from PIL import Image

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal, Signals
from calib.contracts.model import Moment
from calib.contracts.processor import Size
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.files.code import fingerprint_code
from calib.policy.feed import PolicyFeed, chunk_from
from calib.policy.needs import named_cameras, orders_by_name, require_width
from calib.policy.statistics import StatisticsSource, choose_statistics, dataset_statistics
from calib.processing.normalization import Normalizer
from calib.processing.robot import SIGNALS, Robot, RobotProcessor

_RAW_CHUNK = 50  # The longest chunk that a reader of raw inputs asks for.


class RobotFeed(PolicyFeed):
    processor: RobotProcessor
    width_hint = ", or scale another robot's by model.statistics=dataset"
    raw_size: Size | None = None
    """The size of the pictures in a set of raw inputs, for the families that have such sets."""

    def __init__(
        self,
        dataset: Dataset,
        robot: Robot,
        processor_for: Callable[[Robot], RobotProcessor],
        statistics: StatisticsSource,
    ) -> None:
        dataset, given = _with_renamed_signals(dataset, robot), processor_for(robot)
        optional = not given.needs_every_camera
        renames = self._camera_renames(robot)
        super().__init__(dataset, named_cameras(dataset, robot.cameras, renames, optional=optional))
        self.has_actions = dataset.example().action is not None
        signals = SIGNALS if self.has_actions else SIGNALS[:1]
        self._orders = {signal: self._order(signal, robot.keys[signal]) for signal in signals}
        self._order_by_names(robot)
        self._widths: dict[Signal, int | None] = {}
        for signal, most in zip(signals, given.padded_widths, strict=False):
            robot = self._fitted(robot, signal, statistics, most)
        self.processor = processor_for(robot)
        self.trained_cameras = [
            name for key, name in robot.camera_names.items() if key != name or key in robot.filmed
        ]
        self.choices |= {f"{s}_columns": o for s, o in self._orders.items() if isinstance(o, list)}
        self.layout = {"chunk": given.chunk} | {f"{s}_width": self._widths.get(s) for s in SIGNALS}
        convention, width = dataset.convention, robot.width("action")
        if convention and (gripper := convention.gripper) and convention.action_width == width:
            stored = gripper.columns if gripper.signal == "action" else [width - 1]
            order = self.choices.get("action_columns", range(width))
            self.grippers = [place for place, column in enumerate(order) if column in stored]
        if not self.has_actions:
            warn(f"{dataset.name} records no actions, so the samples have no targets.")

    def state(self, moment: Moment) -> Array:
        return np.asarray(self._values(moment.signals, "state")[moment.row])

    def recorded(self, moment: Moment) -> tuple[Array, Array]:
        return chunk_from(self._values(moment.signals, "action"), moment.row, self.processor.chunk)

    def normalized(self, actions: Array, moment: Moment, sample: Sample) -> Array:
        return self.processor.normalized(actions, self.state(moment))

    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        """The values stay raw, since their readers scale them and cut the chunk themselves."""
        if self.raw_size is None:
            return super().policy_inputs(moment, frames)
        size = self.raw_size[::-1]
        pictures = [Image.fromarray(f).resize(size, Image.Resampling.BILINEAR) for f in frames]
        stored = self._values(moment.signals, "action")
        actions, _ = chunk_from(stored, moment.row, max(self.processor.chunk, _RAW_CHUNK))
        state = self.state(moment).astype(np.float32)
        return {"pictures": np.array(pictures), "state": state, "raw_actions": actions}

    def scaled_by_checkpoint(self, signals: Signals) -> Mapping[Signal, Array]:
        own = [s for s in self._orders if self.choices[f"{s}_statistics"] == "checkpoint"]
        values = {signal: self._values(signals, signal) for signal in own}
        if "action" in values:
            state = self._values(signals, "state")
            values["action"] = self.processor.as_learnt(values["action"], state)
        return values

    def _camera_renames(self, robot: Robot) -> Mapping[str, str]:
        return robot.renames

    def _values(self, signals: Signals, signal: Signal) -> Array:
        values, hint = getattr(signals, signal), ""
        if values is not None:
            values, hint = values[:, self._orders.get(signal, slice(None))], self.width_hint
        return require_width(self.dataset, signal, values, self._widths.get(signal), hint)

    def _order(self, signal: Signal, wanted: Mapping[str, int]) -> list[int] | slice:
        stored = self.dataset.columns(signal)
        is_reordered = stored == wanted and list(stored) != list(wanted)
        if not is_reordered or getattr(self.dataset.options, signal):
            return slice(None)
        starts = dict(zip(stored, np.cumsum([0, *stored.values()]).tolist(), strict=False))
        return [starts[key] + column for key, width in wanted.items() for column in range(width)]

    def _order_by_names(self, robot: Robot) -> None:
        """Reorder the single columns, after `_order` has placed the stored keys."""
        names = {signal: self.dataset.names(signal) for signal in self._orders}
        columns = {s: np.arange(len(names[s]))[order] for s, order in self._orders.items()}
        stored = {s: [names[s][column] for column in columns[s]] for s in names}
        # A fine-tune can keep its base's names, and a state can be wider than the actions.
        trained = {s: own for s, own in robot.names.items() if len(own) == robot.width(s)}
        for signal, order in orders_by_name(self.dataset, stored, trained).items():
            self._orders[signal] = columns[signal][order].tolist()

    def _fitted(self, robot: Robot, signal: Signal, source: StatisticsSource, most: int) -> Robot:
        """The robot, with the statistics and the width that this dataset's signal is to have."""
        normalizer = robot.normalizers[signal]
        lacking = None
        if not normalizer.is_complete:
            lacking = f"{normalizer.mode} statistics for the {signal}"
        advice = "Run as it is, the checkpoint would get unscaled values."
        chosen = choose_statistics(source, self.dataset, lacking, advice)
        is_own = chosen == "checkpoint"
        if is_own:
            normalizer.require_sound()  # Before their width is believed.
        # With its own statistics, a dataset of any width fits, as it does when fine-tuning.
        self._widths[signal] = robot.width(signal) if is_own else None
        values = self._values(self.dataset.example(), signal)
        self._widths[signal] = width = values.shape[1]
        require_width(self.dataset, signal, values, min(width, most))
        if not is_own:
            if signal == "action" and any(robot.relative):
                raise CalibError(
                    "This checkpoint sets use_relative_actions, so the dataset's statistics do not "
                    "apply to its actions. Use its own, with model.statistics=checkpoint."
                )
            normalizer = self._of_dataset(normalizer, signal)
            robot = replace(
                robot,
                keys={**robot.keys, signal: {signal: width}},
                normalizers={**robot.normalizers, signal: normalizer},
                unnormalizer=None if signal == "action" else robot.unnormalizer,
            )
        self.choices[f"{signal}_statistics"] = chosen
        self.choices[f"{signal}_normalization"] = normalizer.recorded()
        return robot

    def _of_dataset(self, normalizer: Normalizer, signal: Signal) -> Normalizer:
        order, stated = self._orders[signal], self.dataset.stated_statistics(signal)
        if stated and set(normalizer.needs) <= stated.keys():
            return replace(
                normalizer, statistics={k: np.asarray(v)[order] for k, v in stated.items()}
            )
        computed = dataset_statistics(
            self.dataset,
            f"{signal} in the order {order}, by {fingerprint_code(type(self))}",
            lambda signals: {signal: self._values(signals, signal)},
        )
        return replace(normalizer, statistics=computed[signal])


def _with_renamed_signals(dataset: Dataset, robot: Robot) -> Dataset:
    """The dataset, reading its state or action from a column that the checkpoint renames to it."""
    for signal in SIGNALS:
        trained_on = (old for old, key in robot.renames.items() if key in robot.keys[signal])
        for old in trained_on if getattr(dataset.options, signal) is None else ():
            with suppress(CalibError):
                renamed = type(dataset)(dataset.options.model_copy(update={signal: [old]}))
                if getattr(renamed.example(), signal) is not None:
                    dataset = renamed
    return dataset
