"""Reads LeRobot datasets, v2.0 to v3.0. On the hub, an episode is fetched only when it is read."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa

from calib.base.errors import CalibError, DamagedDataError, DamagedEpisodeError
from calib.base.notices import warn
from calib.contracts.cameras import CameraRig, find_camera, is_named_as_depth
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signal, Signals
from calib.contracts.episodes import first_instruction
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.source import Source
from calib.plugins.datasets.columns import joined, part_names, require_keys
from calib.plugins.datasets.images import decode_rgb
from calib.plugins.datasets.lerobot import audit
from calib.plugins.datasets.lerobot.clips import Clips
from calib.plugins.datasets.lerobot.data_files import DataFiles
from calib.plugins.datasets.lerobot.metadata import INFO, MetaFolder, Row, read_info
from calib.plugins.datasets.lerobot.tables import column, holds_text, scalars, whole_numbers

_TASK_INDEX = "task_index"


class LeRobotOptions(DatasetOptions):
    instruction_key: str | None = None


class LeRobot(Dataset):
    """An episode's address is its number and its data file."""

    options: LeRobotOptions
    fetches_lazily = True

    def __init__(self, options: LeRobotOptions) -> None:
        super().__init__(options)
        self._task_key = options.instruction_key or _TASK_INDEX
        with self.reading(INFO, whole=True):
            if self.source.commit and options.revision is None:
                # LeRobot reads the tag of the dataset's version, which may be older than `main`.
                self.source = self.source.at_tag(read_info(self.source).codebase_version)
            self._meta = MetaFolder(self.source)
            info = self._info = self._meta.info
            self.split_names = list(info.splits or ["train"])
            self.split = self.choose_split(self.split_names)
            self._range = self._range_of(self.split)
            self._keys = {
                signal: require_keys(given or (), info.numeric_keys(), signal, ["observation."])
                or info.usual_keys(*usual)
                for signal, given, usual in (
                    ("state", options.state, ("observation.state", "observation.states", "state")),
                    ("action", options.action, ("action", "actions")),
                )
            }
            self._signal_keys = [*self._keys["state"], *self._keys["action"]]
            info.require_sizes(self._signal_keys)
        self._data = DataFiles(self._meta)
        self._clips = {c: Clips(self._meta, c) for c in self._cameras() if info.is_video(c)}
        self._recent_frames: Recent[Array] = Recent(8)

    @staticmethod
    def recognises(source: Source) -> bool:
        return source.has(INFO) or source.has("meta_data/info.json")

    def files(self) -> list[Path]:
        local = filter(self._meta.holds_data, self.source.walk()) if not self.source.commit else ()
        return [self.source.path(name) for name in dict.fromkeys([*self._meta.names, *local])]

    def episode_files(self, episode: Episode) -> Iterator[Path]:
        number, table = int(episode.address[0]), str(episode.address[1])
        videos = [
            clips.by_episode[number].name
            for clips in self._clips.values()
            if number in clips.by_episode
        ]
        return map(self.source.path, [*self._meta.names, table, *videos])

    def scan(self) -> Index:
        index = Index(fps=self._info.fps, warnings=self._info.warnings())
        listed = self._read_lists(index)
        rig = CameraRig(index.cameras, self.options.cameras)
        needed = [c for c in (rig.in_order() if rig.chosen else index.cameras) if c in self._clips]
        for row in self.with_progress(listed, "episode"):
            with self.tolerating(index.damaged):
                if episode := self._episode(row, [self._clips[c] for c in needed]):
                    index.episodes.append(episode)
                else:
                    index.missing.append(f"episode {row['episode_index']}")
        with self.reading("data", whole=True):
            if self._task_key == _TASK_INDEX:
                audit.audit_tasks(self._meta, index)
            audit.audit_totals(self._meta, self._data, index)
        with suppress(DamagedDataError):  # A bad range stops only those who use its split.
            audit.audit_splits(self._meta, list(map(self._range_of, self.split_names)), index)
        if index.episodes and not self.source.commit:
            # Damage is reported when the episode is read.
            with suppress(DamagedEpisodeError), self.reading(index.episodes[0].origin):
                self._audit(index.episodes[0], needed, index)
        return index

    def read_signals(self, episode: Episode) -> Signals:
        table = self._table(episode, [*self._signal_keys, self._task_key])
        state, action = (joined([column(table, k) for k in keys]) for keys in self._keys.values())
        time = scalars(table, "timestamp") if "timestamp" in table.column_names else None
        tasks = self._tasks(int(episode.address[0]), table)
        if self.source.commit and episode.task.strip() and episode.task not in tasks:
            warn(f"{self.name}: {audit.OTHER_TASKS.format('some episodes')}")
        return Signals(np.arange(len(table)), tasks, state, action, time)

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        number = int(episode.address[0])
        # A video that lost frames damages its episode, whichever camera is asked for first.
        for other in () if self.source.commit else self.rig.in_order():
            if other in self._clips:
                self._frames(episode, other)
        if camera in self._clips:
            frames = self._frames(episode, camera)[list(steps)]
            return self._clips[camera].video(number).read(frames.tolist())
        table = self._table(episode, [camera])
        if camera not in table.column_names:
            raise DamagedDataError(f"the column {camera} is missing.")
        return [decode_rgb(self._image_file(table[camera][step].as_py())) for step in steps]

    def columns(self, signal: Signal) -> dict[str, int]:
        return {key: self._info.features[key].width for key in self._keys[signal]}

    def column_names(self, signal: Signal) -> list[str]:
        own = {key: self._info.features[key].column_names() for key in self._keys[signal]}
        return part_names(self.columns(signal), own)

    def stated_statistics(self, signal: Signal) -> Mapping[str, list[float]] | None:
        if not self.source.commit or not self._keys[signal]:
            return None
        splits = self.every_split()
        numbers = sorted(int(e.address[0]) for split in splits for e in split.episodes)
        is_doubted = any(split.index.missing or split.index.damaged for split in splits)
        if is_doubted or numbers != list(self._meta.listing.rows):
            return None
        example = getattr(self.example(), signal)
        return audit.stated_statistics(self._meta, self._keys[signal], example)

    def is_on_disk(self, episode: int) -> bool:
        return self.source.is_on_disk(str(self.episodes[episode].address[1]))

    def _range_of(self, split: str) -> range:
        """The episodes of a split. An only split gets them all, since its range is often wrong."""
        text = str((self._info.splits or {})[split]) if len(self.split_names) > 1 else ":"
        if not (match := re.fullmatch(r" *(\d{0,18}) *: *(\d{0,18}) *", text)):
            raise DamagedDataError(f"the split {split} is {text!r:.40}, and should be like '0:50'.")
        return range(int(match[1] or 0), int(match[2] or 2**62))

    def _cameras(self) -> list[str]:
        """The picture keys that are not depth, and those that the user names as cameras."""
        pictures = self._info.pictures()
        named = {find_camera(name, pictures) for name in self.options.named_cameras}
        return [
            key
            for key in pictures
            if not self._info.features[key].is_depth(key)
            or (key in named and not is_named_as_depth(key))
        ]

    def _read_lists(self, index: Index) -> list[Row]:
        """The split's rows of the episode list. The cameras and any gaps are noted in `index`."""
        with self.reading(self._meta.tasks_file, whole=True):
            if not self._meta.tasks and not self.source.has(self._meta.tasks_file):
                index.missing.append(self._meta.tasks_file)
        with self.reading("its list of episodes", whole=True):
            listing = self._meta.listing
            if not listing.rows:
                raise DamagedDataError([*listing.damaged, f"{self._meta.names[-1]} is empty."][0])
        for damage in listing.damaged:
            with self.tolerating(index.damaged), self.reading("its list of episodes"):
                raise DamagedDataError(damage)
        with self.reading("its videos", whole=True):
            for camera in self._cameras():
                if camera in self._clips and not self._clips[camera].by_episode:
                    index.missing.append(f"the camera {camera}")
                else:
                    index.cameras.append(camera)
        if depth := [key for key in self._info.pictures() if key not in self._cameras()]:
            index.notes.append(f"Taken for depth, and not used as cameras: {', '.join(depth)}.")
        return [row for number, row in listing.rows.items() if number in self._range]

    def _episode(self, row: Row, cameras: Sequence[Clips]) -> Episode | None:
        number, name, length = row["episode_index"], self._meta.file_of(row), row.get("length")
        if not all(number in clips.by_episode for clips in cameras):
            return None
        with self.reading(f"{name or 'data'}, episode {number}"):
            # The rows decide the task, but on the hub the listed one is used to spare a download.
            has_hint = self._task_key == _TASK_INDEX and len(row["tasks"]) == 1
            if self.source.commit and name and has_hint and length is not None:
                task = row["tasks"][0]
            elif name := self._data.locate(number, name):
                table = self._checked(number, self._data.read(number, name, [self._task_key]))
                tasks, length = self._tasks(number, table), len(table)
                task = first_instruction(tasks)
                for clips in () if self.source.commit else cameras:
                    if number in clips.overlapping:
                        self._match(clips, number, table)
            else:
                return None
        return Episode(task, length, f"{name}, episode {number}", (number, name))

    def _audit(self, episode: Episode, cameras: Sequence[str], index: Index) -> None:
        number, table = int(episode.address[0]), self._table(episode, self._signal_keys)
        if not self.options.fps and (rate := audit.other_rate(self._info, table)):
            videos = [self._clips[camera].video(number) for camera in cameras[:1]]
            label, info = self.source.label, self._info
            is_upheld = any(audit.is_video_at_stated_rate(label, info, rate, v) for v in videos)
            (index.notes if is_upheld else index.warnings).append(
                f"{INFO} gives fps {info.fps:g}, and the timestamps have {rate:.4g} steps a "
                "second. dataset.fps=N sets one clock for both."
            )
        audit.audit_widths(self._info, table, self._signal_keys, index)

    def _table(self, episode: Episode, columns: Sequence[str] = ()) -> pa.Table:
        number = int(episode.address[0])
        if (name := self._data.locate(number, str(episode.address[1]))) is None:
            raise DamagedDataError("no data file holds its rows.")
        return self._checked(number, self._data.read(number, name, columns))

    def _checked(self, number: int, table: pa.Table) -> pa.Table:
        if (length := self._meta.listing.rows[number].get("length")) not in (None, len(table)):
            raise DamagedDataError(f"it has {len(table)} rows, and {length} are listed.")
        return table

    def _frames(self, episode: Episode, camera: str) -> Array:
        number = int(episode.address[0])
        return self._recent_frames.get(
            (number, camera), lambda: self._match(self._clips[camera], number, self._table(episode))
        )

    def _match(self, clips: Clips, number: int, table: pa.Table) -> Array:
        if not self.options.fps and (rate := audit.other_rate(self._info, table)):
            audit.is_video_at_stated_rate(self.source.label, self._info, rate, clips.video(number))
        return clips.frames(number, table)

    def _tasks(self, number: int, table: pa.Table) -> list[str]:
        key = self._task_key
        has_column = key in table.column_names
        if not has_column and key != _TASK_INDEX:
            raise CalibError(
                f"Episode {number} of {self.name} has no column {key}, which should hold the "
                "instruction. Name another: dataset=lerobot dataset.instruction_key=task_index."
            )
        if has_column and key != _TASK_INDEX and holds_text(table, key):
            return [text or "" for text in table[key].to_pylist()]
        numbers = whole_numbers(table, key).tolist() if has_column else []
        if has_column and self._meta.tasks:
            texts = {n: self._meta.task(n) for n in set(numbers)}
            return [texts[n] for n in numbers]
        listed = self._meta.listing.rows[number]["tasks"]
        if has_column and (key != _TASK_INDEX or len(listed) != 1 or len(set(numbers)) > 1):
            raise CalibError(
                f"{self._meta.tasks_file} of {self.source.label} is missing or empty, and only it "
                "says what each task_index means. Check that the copy is complete."
            )
        if len(listed) > 1 or not all(isinstance(task, str) for task in listed):
            raise DamagedDataError(
                f"it has no column task_index to say which step has which task of {listed!r:.120}."
            )
        return [listed[0] if listed else ""] * len(table)

    def _image_file(self, cell: object) -> bytes:
        stored = cell if isinstance(cell, Mapping) else {"bytes": cell}
        if isinstance(data := stored.get("bytes"), bytes) and data:
            return data
        if not isinstance(name := stored.get("path"), str) or not self.source.has(name):
            raise DamagedDataError("a row holds no image, nor the path of one that exists.")
        return self.source.path(name).read_bytes()
