"""Reads what `calib serve record=DIR` saved. A step is one request."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.contracts.checks import parsing
from calib.contracts.conventions import CONVENTIONS
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signals
from calib.files.arrays import Array
from calib.files.recording import IMAGE_PREFIX, SUFFIX, Header
from calib.files.recording_reader import episode_names, read_header, read_steps
from calib.files.source import Source
from calib.plugins.datasets.columns import require_keys
from calib.plugins.datasets.images import decode_rgb

_STEPS = (
    "A step is one request, and its action is the first of the policy's own answer. "
    "An error against these actions measures no skill."
)


class Recording(Dataset):
    """An episode's address is its file."""

    options: DatasetOptions

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        self._names = episode_names(self.source.walk(depth=1))
        if not self._names:
            raise CalibError(f"{self.source.label} holds no *{SUFFIX}. Correct dataset.path.")
        self.split = self.choose_split(["train"])
        require_keys(options.state or (), ["state"], "state", [])
        require_keys(options.action or (), ["actions"], "action", [])

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(episode_names(source.walk(depth=1)))

    def files(self) -> list[Path]:
        return [self._path(name) for name in self._names]

    def episode_files(self, episode: Episode) -> list[Path]:
        return [self._path(episode.origin)]

    def scan(self) -> Index:
        index, robots = Index(notes=[_STEPS]), {}
        for name in self._names:
            with self.tolerating(index.damaged), self.reading(name):
                header, steps = self._header(name)
                index.episodes.append(Episode(header.task, steps, name, (name,)))
                robots[name] = (tuple(header.cameras), header.state_width, header.convention)
        for usual, _ in Counter(robots.values()).most_common(1):
            index.cameras, index.convention = list(usual[0]), usual[2]
            if others := [name for name, robot in robots.items() if robot != usual]:
                index.episodes = [e for e in index.episodes if robots[e.origin] == usual]
                index.warnings.append(
                    "Left out, being of other cameras, or another state or kind of policy, than "
                    f"most: {shortlist(others, 3)}. Move them to a folder of their own."
                )
        return index

    @parsing("the episode")
    def read_signals(self, episode: Episode) -> Signals:
        rows = self._columns_at(episode, range(episode.length), ["time", "state", "actions"])
        states, chunks = rows["state"], rows["actions"]
        return Signals(
            np.arange(episode.length),
            [episode.task] * episode.length,
            None if states[0] is None else np.array(states, np.float32),
            None if chunks[0] is None else np.array([chunk[0] for chunk in chunks], np.float32),
            np.array(rows["time"], np.float64),
        )

    @parsing("the episode")
    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        column = IMAGE_PREFIX + camera
        return [decode_rgb(data) for data in self._columns_at(episode, steps, [column])[column]]

    @parsing("the episode")
    def _header(self, name: str) -> tuple[Header, int]:
        header, steps = read_header(self._path(name))
        limits.require_within(steps, limits.EPISODE_STEPS, "The number of steps")
        if header.convention not in (None, *CONVENTIONS):
            raise DamagedDataError("it is not laid out as `calib serve` writes it.")
        return header, steps

    def _columns_at(
        self, episode: Episode, steps: Sequence[int], columns: Sequence[str]
    ) -> dict[str, list[Any]]:
        table = read_steps(self._path(episode.origin), steps, columns)
        found: dict[str, list[Any]] = table.to_pydict()
        # A damaged page header has no checksum, and pyarrow silently skips such a page.
        if any(len(values) != len(steps) for values in found.values()):
            raise DamagedDataError("some of its rows are missing.")
        return found

    def _path(self, name: str) -> Path:
        """The episode's file. A running server may have turned its journal into parquet by now."""
        finished = name.rpartition(".")[0] + ".parquet"
        return self.source.path(finished if self.source.has(finished) else name)
