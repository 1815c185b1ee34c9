"""Feeds GR00T a history, and the columns, cameras and instruction of `meta/modality.json`."""

from collections.abc import Mapping
from functools import cached_property
from itertools import accumulate

import numpy as np

from calib.base.errors import CalibError, shortlist
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.episodes import Signal, Signals
from calib.contracts.model import Moment
from calib.files.arrays import Array
from calib.files.documents import read_json
from calib.plugins.models.groot.processor import GrootProcessor, openness, signed
from calib.plugins.models.groot.settings import Columns, DatasetModalities
from calib.policy.feed import chunk_from
from calib.policy.robot_feed import RobotFeed
from calib.processing.robot import SIGNALS, Robot

_MODALITIES = "meta/modality.json"
_USUAL_KEYS = {"state": "observation.state", "action": "action"}


class GrootFeed(RobotFeed):
    processor: GrootProcessor
    width_hint = ", or choose another model.embodiment"
    raw_size = (224, 224)

    def __init__(self, dataset: Dataset, processor: GrootProcessor, is_native: bool) -> None:
        """Only a native checkpoint reads `meta/modality.json`. LeRobot takes columns as they
        come."""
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
        changes: dict[str, object] = {}
        if any(list(dataset.columns(signal)) != own for signal, own in keys.items()):
            changes |= {str(signal): own for signal, own in keys.items()}
        if column := self._instruction_column(dataset):
            changes["instruction_key"] = column
        if changes:
            dataset = type(dataset)(dataset.options.model_copy(update=changes))
        super().__init__(dataset, processor.robot, lambda _: processor, "checkpoint")
        self.layout["embodiment"] = processor.embodiment.tag
        if self.has_actions and self._gripper_floor is not None:
            self.choices["stored_gripper_from"] = self._gripper_floor

    def views(self, moment: Moment) -> list[tuple[str, int]]:
        """Before an episode's start, its first frame stands in."""
        steps = [max(0, moment.pick.step + n) for n in self.processor.embodiment.frame_offsets]
        return [(camera, step) for step in steps for camera in self.cameras.values()]

    def recorded(self, moment: Moment) -> tuple[Array, Array]:
        offsets = list(self.processor.embodiment.action_offsets)
        actions = self._values(moment.signals, "action")
        chunk, is_pad = chunk_from(actions, moment.row, max(offsets) + 1)
        return chunk[offsets], is_pad[offsets]

    def _camera_renames(self, robot: Robot) -> Mapping[str, str]:
        named = self._named.video.items()
        return {**robot.renames, **{c.original_key: key for key, c in named if c.original_key}}

    def _values(self, signals: Signals, signal: Signal) -> Array:
        """A gripper is given as the policy answers, whichever way the dataset stores it."""
        values = super()._values(signals, signal)
        if signal == "state" or self._gripper is None:
            return values
        values, floor = np.array(values), self._gripper_floor
        gripper, answers_signed = values[:, self._gripper], self.processor.embodiment.signed_gripper
        if floor == 0 and gripper.min() < -0.5:
            raise CalibError(
                f"The gripper of {self.dataset.name} runs from 0 in most episodes, and from -1 in "
                "others. Keep each kind in a dataset of its own, and use dataset=mixture."
            )
        if floor == 0 and answers_signed is not None:
            gripper[:] = signed(gripper)
        elif floor == -1 and answers_signed is None:
            gripper[:] = openness(gripper)
        return values

    @cached_property
    def _gripper(self) -> int | None:
        """The action's column, if any, that the policy and the dataset may give in other ranges."""
        column = self.processor.embodiment.signed_gripper
        return (
            self.processor.unsigned_gripper(self.dataset.convention) if column is None else column
        )

    @cached_property
    def _gripper_floor(self) -> int | None:
        """The low end of the stored gripper. It is -1 in LIBERO's own data, and 0 in NVIDIA's
        copies, where 1 means open."""
        if self._gripper is None:
            return None
        order, convention = self._orders["action"], self.dataset.convention
        stored = order[self._gripper] if isinstance(order, list) else self._gripper
        if (floor := self.dataset.gripper_floor(stored)) is not None:
            return floor
        if convention and convention.gripper:
            return -1 if convention.gripper.open < 0 else 0
        warn(
            f"The gripper of {self.dataset.name} stays at 1, which is taken for closed, as in "
            "LIBERO. If it is open, add dataset.convention=openx."
        )
        return -1

    def _instruction_column(self, dataset: Dataset) -> str | None:
        """The column that NVIDIA's loader reads, unless the user chose one or it is the usual."""
        key, named = self.processor.embodiment.language_key, self._named.annotation
        if key in (None, "task") or getattr(dataset.options, "instruction_key", "") is not None:
            return None
        if key == "sub_task":
            raise CalibError(
                "The policy takes its instruction from each episode's sub_tasks, which calib does "
                "not read. Name a column that has it: dataset=lerobot dataset.instruction_key=KEY."
            )
        columns = {
            f"annotation.{name}": own.original_key or f"annotation.{name}"
            for name, own in named.items()
            if "validity" not in name
        }
        # Another robot's data may call its only instruction by another name.
        found = {columns[key]} if key in columns else set(columns.values())
        if len(found) > 1:
            raise CalibError(
                f"The policy takes its instruction from {key}, and {_MODALITIES} of {dataset.name} "
                f"has {shortlist(sorted(found), 10)}. Choose one with dataset=lerobot "
                "dataset.instruction_key=COLUMN."
            )
        return next(iter(found - {"task_index"}), None)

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
