"""Reads RLDS (TFDS) datasets without TensorFlow. Each record is one episode."""

import math
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.contracts.checks import parsing
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signal, Signals
from calib.contracts.episodes import first_instruction
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.fingerprints import fingerprint
from calib.files.source import Source
from calib.plugins.datasets.columns import joined, part_names, require_keys
from calib.plugins.datasets.images import UNREAD_CAMERAS
from calib.plugins.datasets.rlds import metadata
from calib.plugins.datasets.rlds.records import CONTAINERS, Example


class RLDSOptions(DatasetOptions):
    instruction_key: str | None = None
    aliases: Mapping[str, str | list[str]] = {}


class RLDS(Dataset):
    """An episode's address is the number of its shard and its position in that shard."""

    options: RLDSOptions

    def __init__(self, options: RLDSOptions) -> None:
        super().__init__(options)
        aliases = options.aliases.get(options.name or "", [])
        aliases = [aliases] if isinstance(aliases, str) else aliases
        names = [name for name in (options.name, *aliases) if name]
        self._folder, folder_name = metadata.find_dataset(self.source, names)
        self.name = options.name if options.name and "*" not in options.name else folder_name
        container, self._shards_by_split = metadata.read_splits(self.source, self._folder)
        if container not in CONTAINERS:
            raise CalibError(f"{self.name} is stored as {container}. Rebuild it as tfrecord.")
        self._container = CONTAINERS[container]
        self.split_names = list(self._shards_by_split)
        self.split = self.choose_split(self.split_names)
        self._shards = self._shards_by_split[self.split]
        self.features = metadata.read_step_features(self._path(metadata.FEATURES))
        named = [options.instruction_key] if options.instruction_key else None
        usual = metadata.usual_instruction(self.features)
        self._instruction = self._keys(named, "instruction_key") or usual
        self._state = self._keys(options.state, "state") or metadata.usual_state(self.features)
        self._action = self._keys(options.action, "action") or metadata.usual_action(self.features)
        self._cameras = metadata.camera_keys(self.features, options.named_cameras)
        with self.reading(metadata.FEATURES, whole=True):
            self._require_sizes()
        self._recent: Recent[Example] = Recent(1)

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(metadata.version_folders(source))

    def files(self) -> list[Path]:
        present = [shard.name for shard in self._shards if self.source.has(shard.name)]
        shards = map(self.source.path, self.with_progress(present, "shard", "Fetching"))
        return [self._path(metadata.FEATURES), *shards]

    def episode_files(self, episode: Episode) -> list[Path]:
        shard = self._shards[int(episode.address[0])]
        return [self._path(metadata.FEATURES), self.source.path(shard.name)]

    @cached_property
    def cache_stamp(self) -> str:
        """The index also depends on the list of shards, although the fingerprint does not."""
        return fingerprint(super().cache_stamp, repr(self._shards), self._unlisted())

    def scan(self) -> Index:
        index, first = Index(cameras=list(self._cameras)), 0
        if unread := metadata.unread_cameras(self.features):
            index.warnings.append(UNREAD_CAMERAS.format(shortlist(unread)))
        if unlisted := self._unlisted():
            index.warnings.append(
                f"{metadata.INFO} does not list {shortlist(unlisted, 3)}; left out."
            )
        for number, shard in enumerate(self.with_progress(self._shards, "shard")):
            if self.source.has(shard.name):
                with self.tolerating(index.damaged):
                    self._scan_shard(number, first, index)
            else:
                index.missing.append(f"{shard.name} ({shard.episodes} episodes)")
            first += shard.episodes
        return index

    def _scan_shard(self, number: int, first: int, index: Index) -> None:
        shard = self._shards[number]
        with self.reading(shard.name):
            records = self._container(self.source.path(shard.name))
        positions = records.positions()
        for record in range(shard.episodes):
            origin = f"{shard.name}, record {record} (episode {first + record})"
            with self.reading(f"{origin} to the end of that shard"):
                if (position := next(positions, None)) is None:
                    raise DamagedDataError(f"the shard is cut off: {shard.episodes} are listed.")
            with self.tolerating(index.damaged), self.reading(origin):
                payload = records.read(position)
                example = Example(payload, self.features)
                task = first_instruction(self._tasks(example))
                checksum = xxhash.xxh3_64_hexdigest(payload)
                episode = Episode(task, example.length, origin, (number, position), checksum)
                index.episodes.append(episode)
        with self.reading(shard.name):
            if next(positions, None) is not None:
                raise DamagedDataError(f"it has more records than the {shard.episodes} listed.")

    def read_signals(self, episode: Episode) -> Signals:
        example = self._example(episode)
        with parsing("its state or action"):
            state, action = (
                joined([np.asarray(example.values(key)) for key in keys if example.length])
                for keys in (self._state, self._action)
            )
        return Signals(np.arange(example.length), self._tasks(example), state, action)

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        return self._example(episode).pictures(camera, steps)

    def values(self, episode: int, key: str) -> Sequence[Any] | Array:
        """The values of any key under `steps/`, one for each step."""
        (key,) = self._keys([key], "state")
        with self.reading(self.episodes[episode].origin):
            return self._example(self.episodes[episode]).values(key)

    def checksum_of(self, episodes: Iterable[int]) -> str:
        """Indexing has hashed each record whole, so no shard need be read again."""
        return self.index.fingerprint

    def known_as(self) -> list[str]:
        return [*super().known_as(), metadata.stored_name(self.source, self._folder)]

    def column_names(self, signal: Signal) -> list[str]:
        keys = self._state if signal == "state" else self._action
        return part_names({key: self.features[key].width for key in keys})

    def _require_sizes(self) -> None:
        for key in (*self._state, *self._action):
            limits.require_within(self.features[key].width, limits.WIDTH, f"The width of {key}")
        for key in self._cameras:
            pixels = abs(math.prod(self.features[key].shape[:2]))
            limits.require_within(pixels, limits.IMAGE_PIXELS, f"The pixel count of {key}")

    def _unlisted(self) -> list[str]:
        return metadata.unlisted_shards(self.source, self._folder, self._shards_by_split)

    def _example(self, episode: Episode) -> Example:
        def read() -> Example:
            shard, position = map(int, episode.address)
            records = self._container(self.source.path(self._shards[shard].name))
            return Example(records.read(position), self.features)

        return self._recent.get(episode.address, read)

    def _tasks(self, example: Example) -> Sequence[str]:
        if not self._instruction:
            return [""] * example.length
        with parsing("its instruction"):
            return [_text(value) for value in example.values(self._instruction[0])]

    def _keys(self, given: Sequence[str] | None, option: str) -> list[str]:
        keys = (key.removeprefix("steps/") for key in given or ())
        return require_keys(keys, self.features, option, ["observation/"])

    def _path(self, name: str) -> Path:
        return self.source.path(posixpath.join(self._folder, name))


def _text(value: str | Array) -> str:
    """Language Table stores an instruction as zero-padded character codes."""
    if isinstance(value, str):
        return value
    codes = [int(code) for code in value if code]
    try:
        return bytes(codes).decode()
    except ValueError:
        return "".join(map(chr, codes))
