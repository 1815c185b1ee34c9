"""Feeds GR00T a history, and the columns and cameras that `meta/modality.json` names."""

from collections.abc import Mapping, Sequence
from itertools import accumulate

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal, Signals
from calib.contracts.model import Moment
from calib.contracts.processor import Size
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.files.documents import read_json
from calib.plugins.models.groot.processor import GrootProcessor, openness, signed
from calib.plugins.models.groot.settings import Columns, DatasetModalities
from calib.policy.feed import chunk_from
from calib.policy.robot_feed import RobotFeed
from calib.processing.robot import SIGNALS, Robot

_MODALITIES = "meta/modality.json"
_USUAL_KEYS = {"state": "observation.state", "action": "action"}
_RAW_SIZE = (224, 224)


class GrootFeed(RobotFeed):
    processor: GrootProcessor
    width_hint = ", or choose another model.embodiment"

    def __init__(self, dataset: Dataset, processor: GrootProcessor, is_native: bool) -> None:
        """LeRobot takes a dataset's columns as they come, and so does its kind of checkpoint."""
        self.processor, self._named = processor, DatasetModalities()
        if is_native and dataset.source.has(_MODALITIES):
            stated = read_json(dataset.source.path(_MODALITIES))
            self._named = DatasetModalities.read(stated, f"{_MODALITIES} of {dataset.name}")
        self._columns = {signal: self._groups(dataset, signal) for signal in SIGNALS}
        keys = {
            signal: list(dict.fromkeys(c.original_key or _USUAL_KEYS[signal] for c in columns))
            for signal, columns in self._columns.items()
            if columns
        }
        if any(list(dataset.columns(signal)) != own for signal, own in keys.items()):
            changes = {str(signal): own for signal, own in keys.items()}
            dataset = type(dataset)(dataset.options.model_copy(update=changes))
        self._gripper = processor.unsigned_gripper(dataset.convention)
        if dataset.convention and dataset.convention.doubt(dataset.example().action):
            self._gripper = None  # It is stored from 0 to 1 already, as NVIDIA's copies are.
        super().__init__(dataset, processor.robot, lambda _: processor, "checkpoint")
        self.layout["embodiment"] = processor.embodiment.tag
        self.choices |= {f"{s}_columns": self._orders[s] for s in keys if s in self._orders}

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        """Before an episode's start, its first frame stands in."""
        steps = [max(0, moment.pick.step + n) for n in self.processor.embodiment.frame_offsets]
        return [(camera, step) for step in steps for camera in self.cameras.values()]

    def sizes(self, moment: Moment) -> list[Size]:
        episode = moment.pick.episode
        return [self.dataset.frame_size(episode, step, name) for name, step in self.views(moment)]

    def recorded(self, moment: Moment) -> tuple[Array, Array]:
        offsets = list(self.processor.embodiment.action_offsets)
        actions = self._values(moment.signals, "action")
        chunk, is_pad = chunk_from(actions, moment.row, max(offsets) + 1)
        return chunk[offsets], is_pad[offsets]

    def policy_inputs(self, moment: Moment, frames: Sequence[Array]) -> Sample:
        return self.raw_inputs(moment, frames, _RAW_SIZE)

    def _camera_renames(self, robot: Robot) -> Mapping[str, str]:
        named = self._named.video.items()
        return {**robot.renames, **{c.original_key: key for key, c in named if c.original_key}}

    def _values(self, signals: Signals, signal: Signal) -> Array:
        """A gripper is given as the policy answers, whichever way the dataset stores it."""
        values = super()._values(signals, signal)
        answers_signed = self.processor.embodiment.signed_gripper
        if signal == "action" and self._gripper != answers_signed:
            values = np.array(values)
            if self._gripper is not None:
                values[:, self._gripper] = openness(values[:, self._gripper])
            if answers_signed is not None and values[:, answers_signed].min() >= 0:
                values[:, answers_signed] = signed(values[:, answers_signed])
        return values

    def _order(self, signal: Signal, wanted: Mapping[str, int]) -> list[int] | slice:
        if not self._columns[signal]:
            return super()._order(signal, wanted)
        stored = self.dataset.columns(signal)
        order: list[int] = []
        starts = dict(zip(stored, accumulate(stored.values(), initial=0), strict=False))
        for (name, width), columns in zip(wanted.items(), self._columns[signal], strict=True):
            key = columns.original_key or _USUAL_KEYS[signal]
            if columns.end - columns.start != width or columns.end > stored.get(key, 0):
                raise CalibError(
                    f"{_MODALITIES} of {self.dataset.name} gives {name} the columns "
                    f"{columns.start} to {columns.end} of the {stored.get(key, 0)} in {key}, and "
                    f"the policy takes {width}. Correct that file{self.width_hint}."
                )
            order += range(starts[key] + columns.start, starts[key] + columns.end)
        return order

    def _groups(self, dataset: Dataset, signal: Signal) -> list[Columns]:
        """Where the embodiment's groups lie; empty if the signal is to be taken as it comes."""
        named: Mapping[str, Columns] = getattr(self._named, signal)
        if not named or getattr(dataset.options, signal):
            return []
        wanted = self.processor.robot.keys[signal]
        if absent := [name for name in wanted if name not in named]:
            raise CalibError(
                f"The policy takes the {signal} groups {shortlist(absent, 10)}, and {_MODALITIES} "
                f"of {dataset.name} has {shortlist(named, 10)}. Take its columns in their stored "
                f"order with dataset.{signal}=[{_USUAL_KEYS[signal]}]{self.width_hint}."
            )
        return [named[name] for name in wanted]
