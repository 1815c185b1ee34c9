"""Feeds a LeRobot policy whose language model reads only a prefix: SmolVLA and pi0.5."""

from collections.abc import Callable

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts.dataset import Dataset
from calib.contracts.model import ModelOptions, Moment
from calib.contracts.sample import Sample
from calib.files.arrays import Array
from calib.plugins.models.common.lerobot_files import LeRobotFiles
from calib.plugins.models.common.robot import Robot, RobotFeed, StatisticsSource
from calib.plugins.models.common.text import Vocabulary

PREFIX_DEFAULTS = {"chunk_size": 50, "max_state_dim": 32, "max_action_dim": 32}
Prefix = Callable[[Robot, str, Array, int], Sample]
"""The rows for a task, a raw state and a number of cameras."""


class PrefixOptions(ModelOptions):
    base: str | None = None
    statistics: StatisticsSource = "auto"


class PrefixFeed(RobotFeed):
    def __init__(
        self,
        dataset: Dataset,
        files: LeRobotFiles,
        robot: Robot,
        statistics: StatisticsSource,
        prefix: Prefix,
    ) -> None:
        config = files.config
        self._noise_shape = (config["chunk_size"], config["max_action_dim"])
        width = min(config["max_state_dim"], config["max_action_dim"])
        super().__init__(
            dataset,
            robot,
            statistics,
            chunk=config["chunk_size"],
            max_width=width,
            optional_cameras=True,
        )
        self._prefix, self._relative = prefix, files.step("relative_actions_processor")
        self._is_relative = bool(
            self._relative.get("enabled") or config.get("use_relative_actions")
        )
        if self._is_relative and self.choices.get("action_statistics") == "dataset":
            raise CalibError(
                "This checkpoint sets use_relative_actions, so the dataset's statistics do not "
                "apply to its actions. Use one that has its own, with model.statistics=checkpoint."
            )
        if not self.has_actions:
            warn(f"{dataset.name} records no actions, so the samples have no targets.")

    def prepare(self, moment: Moment) -> Sample:
        state = self.state(moment)
        sample = self._prefix(self.robot, moment.task, state, len(self.cameras))
        sample["noise"] = moment.random("noise").standard_normal(self._noise_shape, np.float32)
        if not self.has_actions:
            return sample
        chunk, is_pad = self.actions(moment)
        origin = self._origin(state, chunk.shape[1])
        targets = self.robot.targets(chunk.astype(np.float32) - origin, is_pad)
        targets["action_units"][1] += origin
        return sample | targets

    def _origin(self, state: Array, width: int) -> Array:
        """What the actions are measured from: the state, for the joints that are relative."""
        origin = np.zeros(width, np.float32)
        if self._is_relative:
            origin[: len(state)] = state[:width]
            excluded = [name.lower() for name in self._relative.get("exclude_joints") or ()]
            for column, name in enumerate((self._relative.get("action_names") or ())[:width]):
                origin[column] *= not any(word in name.lower() for word in excluded)
        return origin


def truncated(ids: Array, files: LeRobotFiles, vocabulary: Vocabulary) -> Array:
    most = (
        files.step("tokenizer_processor").get("max_length") or files.config["tokenizer_max_length"]
    )
    return ids[-most:] if vocabulary.settings.get("truncation_side") == "left" else ids[:most]
