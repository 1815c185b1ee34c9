"""A LeRobot dataset. From the hub, an episode's files are fetched only when it is read."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa

from calib.base.errors import DamagedDataError
from calib.base.terminal import progress
from calib.contracts.cameras import CameraRig
from calib.contracts.dataset import Dataset, DatasetOptions
from calib.contracts.episodes import Episode, Index, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.source import Source
from calib.plugins.datasets.columns import joined, require_keys
from calib.plugins.datasets.images import decode_rgb
from calib.plugins.datasets.lerobot.metadata import INFO, Metadata, Row
from calib.plugins.datasets.lerobot.rows import Rows, column
from calib.plugins.datasets.video import Video

_Clip = tuple[str, int]
"""A video file, and the number of an episode's first frame in it."""


class LeRobot(Dataset):
    """An episode's address is its number, its table, then camera, video and first frame in turn."""

    fetches_lazily = True

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        with self.reading(f"{INFO} or the lists beside it", whole=True):
            meta = self._meta = Metadata(self.source)
            splits = meta.info.get("splits") or {"train": ":"}
            self.split = self.choose_split(list(splits))
            # A lone split often has a wrong range, and can only mean every episode.
            start, end = splits[self.split].split(":") if len(splits) > 1 else ("", "")
            self._range, self._splits = range(int(start or 0), int(end or 2**62)), list(splits)
            self._keys = {
                signal: require_keys(given or (), meta.numeric_keys(), signal, ["observation."])
                or meta.usual_keys(*usual)
                for signal, given, usual in (
                    ("state", options.state, ("observation.state", "observation.states", "state")),
                    ("action", options.action, ("action", "actions")),
                )
            }
        self._rows = Rows(meta)
        self._videos: Recent[Video] = Recent(6)

    @staticmethod
    def recognises(source: Source) -> bool:
        return source.has(INFO) or source.has("meta_data/info.json")

    def files(self) -> list[Path]:
        names = self._meta.names()
        if self.source.commit is None:
            names += [n for n in self.source.walk() if n.endswith((".parquet", ".mp4", ".mkv"))]
        return [self.source.path(name) for name in dict.fromkeys(names)]

    def scan(self) -> Index:
        index = Index(fps=self._meta.fps)
        with self.reading(f"{INFO} or the lists beside it", whole=True):
            listed, clips = self._meta.episodes(), {}
            for camera in self._meta.cameras():
                if self._meta.is_video(camera):
                    clips[camera] = self._clips(camera, listed)
                is_absent = camera in clips and not clips[camera]
                (index.missing if is_absent else index.cameras).append(camera)
            index.missing = [f"the camera {camera}" for camera in index.missing]
            listed = [row for row in listed if row["episode_index"] in self._range]
        rig = CameraRig(index.cameras, self.options.cameras)
        needed = [c for c in (rig.in_order() if rig.chosen else index.cameras) if c in clips]
        with progress(f"Indexing {self.name}", len(listed), "episode") as bar:
            for row in listed:
                number = row["episode_index"]
                videos = {c: found[number] for c, found in clips.items() if number in found}
                with self.tolerating(index.damaged):
                    episode = self._episode(row, videos) if videos.keys() >= set(needed) else None
                    if episode:
                        index.episodes.append(episode)
                    else:
                        index.missing.append(f"episode {number}")
                bar.update()
        return index

    def _episode(self, row: Row, videos: Mapping[str, _Clip]) -> Episode | None:
        number, table = row["episode_index"], self._meta.file_of(row)
        # The listed tasks are only a hint, but one that spares a download. GR00T adds `valid`.
        hints = [task for task in row.get("tasks") or () if task != "valid"]
        with self.reading(f"{table or 'data'}, episode {number}"):
            if self.source.commit and table and len(hints) == 1 and "length" in row:
                task, length = hints[0], row["length"]
            elif table := self._rows.locate(number, table):
                tasks = self._tasks(self._rows.read(number, table, ["task_index"]))
                task, length = next((text for text in tasks if text.strip()), ""), len(tasks)
                if length != row.get("length", length):
                    raise DamagedDataError(f"it has {length} rows, and {row['length']} are listed.")
            else:
                return None
            for camera, (name, first) in videos.items():
                end = row.get(f"videos/{camera}/to_timestamp")
                if end and round(end * self._meta.fps) - first < length:
                    raise DamagedDataError(
                        f"its part of {name} is shorter than its {length} steps."
                    )
        clips = [item for camera, clip in videos.items() for item in (camera, *clip)]
        return Episode(task, length, f"{table}, episode {number}", (number, table, *clips))

    def _clips(self, camera: str, listed: Sequence[Row]) -> dict[int, _Clip]:
        if self._meta.is_v3 and listed and f"videos/{camera}/from_timestamp" not in listed[0]:
            return self._clips_by_counting(camera, listed)
        return {
            row["episode_index"]: (name, round(start * self._meta.fps))
            for row in listed
            if (name := self._meta.file_of(row, camera))
            and (start := row.get(f"videos/{camera}/from_timestamp", 0)) is not None
        }

    def _clips_by_counting(self, camera: str, listed: Sequence[Row]) -> dict[int, _Clip]:
        """With no offsets recorded, the videos must hold exactly the listed episodes, in order."""
        names = [name for name in self.source.walk(f"videos/{camera}") if name.endswith(".mp4")]
        ends = list(accumulate(len(Video(self.source.path(name))) for name in names))
        starts = [0, *accumulate(row["length"] for row in listed)]
        if names and (ends[-1] != starts[-1] or not set(ends) <= set(starts)):
            raise DamagedDataError(
                f"the episode table does not say where each episode lies in {camera}, "
                f"whose {ends[-1]} frames do not match the {starts[-1]} steps."
            )
        files = np.searchsorted(ends, starts, side="right").tolist()
        return {
            row["episode_index"]: (names[file], start - [0, *ends][file])
            for row, start, file in zip(listed, starts, files, strict=False)
            if file < len(names)
        }

    def read_signals(self, episode: Episode) -> Signals:
        keys = self._keys
        table = self._table(episode, [*keys["state"], *keys["action"], "timestamp", "task_index"])
        state, action = (joined([column(table, k) for k in keys[s]]) for s in ("state", "action"))
        time = column(table, "timestamp").ravel() if "timestamp" in table.column_names else None
        return Signals(np.arange(len(table)), self._tasks(table), state, action, time)

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        if not self._meta.is_video(camera):
            cells = self._table(episode, [camera])[camera]
            return [decode_rgb(self._image_file(cells[step].as_py())) for step in steps]
        clips = episode.address[2:]
        if camera not in clips[::3]:
            raise DamagedDataError("its video is missing.")
        name, first = clips[clips.index(camera) + 1 : clips.index(camera) + 3]
        video = self._videos.get(name, lambda: Video(self.source.path(str(name)), self._meta.fps))
        return video.read((int(first) + self._frame_numbers(episode)[list(steps)]).tolist())

    def columns(self, signal: Literal["state", "action"]) -> dict[str, int]:
        return {key: math.prod(self._meta.features[key]["shape"]) for key in self._keys[signal]}

    def every_split(self) -> list["LeRobot"]:
        return [self.with_split(split) for split in self._splits]

    def is_on_disk(self, episode: int) -> bool:
        return self.source.is_on_disk(str(self.episodes[episode].address[1]))

    def _table(self, episode: Episode, columns: Sequence[str]) -> pa.Table:
        number = int(episode.address[0])
        if (name := self._rows.locate(number, str(episode.address[1]))) is None:
            raise DamagedDataError("no data file holds its rows.")
        return self._rows.read(number, name, columns)

    def _frame_numbers(self, episode: Episode) -> Array:
        """Step n shows frame n, unless rows were removed from the table but not from the video."""
        table = self._table(episode, ["timestamp"])
        numbers = np.arange(len(table))
        if {"frame_index", "timestamp"} <= set(table.column_names):
            stored = column(table, "frame_index").ravel()
            if (np.diff(stored) != 1).any() or stored[0] > 1:
                seconds = column(table, "timestamp").ravel().astype(np.float64)
                return np.round(seconds * self._meta.fps).astype(np.int64)
        return numbers

    def _tasks(self, table: pa.Table) -> list[str]:
        numbers = column(table, "task_index").ravel().tolist()
        if unknown := set(numbers) - self._meta.tasks.keys():
            raise DamagedDataError(f"task_index {min(unknown)} is not in the list of tasks.")
        return [self._meta.tasks[number] for number in numbers]

    def _image_file(self, cell: Mapping[str, bytes]) -> bytes:
        return cell["bytes"] or self.source.path(str(cell["path"])).read_bytes()
