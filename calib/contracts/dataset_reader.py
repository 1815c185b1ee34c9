"""What a dataset's reader implements, the keys that it takes, and its cached index of episodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal, TypeVar

from pydantic import Field, PositiveFloat, field_validator

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, DamagedEpisodeError, suggest
from calib.base.options import ONE_IS_A_LIST, Options, Plugin
from calib.base.terminal import progress
from calib.contracts import checks
from calib.contracts.conventions import CONVENTIONS
from calib.contracts.episodes import Episode, Index, Signal, Signals
from calib.files.arrays import Array
from calib.files.cache import Watch, recall, remember
from calib.files.checksums import fingerprint_contents
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.files.source import Source, open_source

T = TypeVar("T")
Keys = Annotated[list[str], Field(min_length=1)]
KeysByName = Annotated[dict[str, str], Field(min_length=1)]


class DatasetOptions(Options):
    locations = frozenset({"path", "revision"})

    path: str | None = None
    revision: str | None = None
    name: str | None = None
    split: str | None = None
    cameras: Annotated[Keys | KeysByName | None, ONE_IS_A_LIST] = None
    state: Annotated[Keys | None, ONE_IS_A_LIST] = None
    action: Annotated[Keys | None, ONE_IS_A_LIST] = None
    column_order: Literal["auto", "stored"] | Keys = "auto"
    instruction: str | None = None
    fps: PositiveFloat | None = None
    convention: str | None = None
    orientation: Literal["auto", "stored", "rotate_180", "flip_vertical", "mirror"] = "auto"
    bgr: Annotated[bool | Keys | None, ONE_IS_A_LIST] = None
    chunk: Annotated[int, Field(gt=0, le=limits.CHUNK)] | None = None
    on_error: Literal["fail", "skip"] = "fail"

    @property
    def named_cameras(self) -> list[str]:
        """The dataset's cameras that `cameras` names, in either of its forms."""
        return list(self.cameras.values() if isinstance(self.cameras, dict) else self.cameras or ())

    @field_validator("convention")
    @classmethod
    def _known_convention(cls, name: str | None) -> str | None:
        if name is not None and name not in CONVENTIONS:
            raise ValueError(suggest(name, CONVENTIONS))
        return name

    @field_validator("instruction")
    @classmethod
    def _usable_instruction(cls, text: str | None) -> str | None:
        try:
            limits.require_instruction(text or "")
        except DamagedDataError as error:
            # For a ValueError, the message would repeat the whole instruction.
            raise DamagedDataError(f"dataset.instruction is not valid. {error}") from None
        return text


class DatasetReader(Plugin, ABC):
    """The methods of `Dataset` that deal with files. A plugin subclasses `Dataset`."""

    options: DatasetOptions
    fetches_lazily: ClassVar[bool] = False
    """Whether `files` omits some files of a dataset on the hub. Its commit then identifies them."""

    def __init__(self, options: DatasetOptions) -> None:
        if not isinstance(options, DatasetOptions):
            raise CalibError(f"The options of {type(self).__name__} must be DatasetOptions.")
        super().__init__(options)
        self.source = self.open_source()
        self.name = options.name or Path(self.source.label).name.encode(errors="replace").decode()
        self.split = "train"
        self.split_names: Sequence[str] = ()
        """The splits that together hold each episode once, if the reader knows of others."""
        self._watch = Watch()
        self._may_cache = True

    @classmethod
    def options_class(cls) -> type[Options]:
        options = super().options_class()
        if not issubclass(options, DatasetOptions):
            raise CalibError(
                f"{options.__name__}, the options of the reader {cls.__name__}, must be a subclass "
                "of calib.plugin.DatasetOptions, which has the keys of every dataset."
            )
        return options

    def open_source(self) -> Source:
        if self.options.path is None:
            raise CalibError("This dataset has no default location. Add dataset.path=FOLDER.")
        return open_source(self.options.path, self.options.revision, "dataset", "dataset.path")

    @staticmethod
    def recognises(source: Source) -> bool:
        """Whether `dataset=auto` should choose this reader."""
        return False

    @abstractmethod
    def files(self) -> list[Path]:
        """The files that make up the fingerprint. The index is rebuilt when one changes."""

    @abstractmethod
    def scan(self) -> Index:
        """List the episodes, without decoding an image."""

    @abstractmethod
    def read_signals(self, episode: Episode) -> Signals: ...

    @abstractmethod
    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        """The stored frames as uint8 [H, W, 3]. The steps are distinct and in rising order."""

    def depth(self, episode: int, step: int, camera: str) -> Array | None:
        """The depth map as [H, W] in metres, if the camera recorded one."""
        return None

    def camera_matrices(self, episode: int, step: int, camera: str) -> tuple[Array, Array] | None:
        """The 3×3 intrinsics and the 4×4 camera-to-world extrinsics, if recorded."""
        return None

    def text_embedding(self, episode: int) -> Array:
        """The embedding of the instruction that is stored with an episode."""
        raise CalibError(f"{self.name} stores no text embeddings. Set model.text_embedding=false.")

    def known_as(self) -> list[str]:
        """The names by which a published dataset may be recognised."""
        return [self.name, Path(self.source.label).name]

    def columns(self, signal: Signal) -> dict[str, int]:
        """The stored keys that were joined to make a signal, with their widths, if known."""
        return {}

    def column_names(self, signal: Signal) -> Sequence[str]:
        """What the files call each column of a signal, if they do."""
        return ()

    def stated_statistics(self, signal: Signal) -> Mapping[str, list[float]] | None:
        """The `mean`, `std`, `min` and `max` in the metadata, if using them spares a download."""
        return None

    def episode_files(self, episode: Episode) -> Iterable[Path]:
        """The files that an episode is read from. Naming fewer than all makes checks cheaper."""
        return self._files

    def is_on_disk(self, episode: int) -> bool:
        """Whether an episode's signals can be read without a download."""
        return True

    @cached_property
    def _files(self) -> list[Path]:
        return self.files()

    @cached_property
    def cache_stamp(self) -> str:
        """A hash that changes with the files and the reader's code. It holds on this machine
        only."""
        files = self._watch.add(self._files)
        return fingerprint(files, self.source.commit, fingerprint_code(type(self)))

    @cached_property
    def index(self) -> Index:
        # Neither affects the index.
        options = self.options.model_dump(exclude={"bgr", "column_order"})
        key = (type(self).__qualname__, self.source.label, options)
        index = recall("indexes", key, Index, self.cache_stamp)
        if index is None:
            index = self._build_index()
            if self._may_cache:
                remember("indexes", key, index, self.cache_stamp)
        return index

    def _build_index(self) -> Index:
        index, sound = self.scan(), []
        for episode in index.episodes:
            with self.tolerating(index.damaged), self.reading(episode.origin):
                checks.check_episode(episode)
                sound.append(episode)
        listing = [(e.task, e.length, e.idle, e.checksum) for e in sound]
        unseen = self.source.commit if self.fetches_lazily else None
        content = fingerprint(fingerprint_files(self._files), listing, unseen)
        self._require_as_seen(self._files)
        return replace(index, episodes=sound, fingerprint=content)

    def checksum_of(self, episodes: Iterable[int]) -> str:
        """A hash of every byte that these episodes are read from.

        The index's fingerprint only samples a large dataset, which is too weak to reuse a result.
        """
        if self.source.commit and self.fetches_lazily:
            return self.source.commit
        listed = (self.episodes[episode] for episode in sorted(episodes))
        paths = (path for episode in listed for path in self.episode_files(episode))
        return fingerprint_contents(dict.fromkeys(paths))

    def require_unchanged(self, episodes: Iterable[int]) -> None:
        """Stop if these episodes' files were written since they were fingerprinted.

        Call it after reading them, on the machine that made the index. It reads no content, and
        also notices a file that was replaced and then put back.
        """
        listed = (self.episodes[episode] for episode in set(episodes))
        self._require_as_seen(path for episode in listed for path in self.episode_files(episode))

    def _require_as_seen(self, paths: Iterable[Path]) -> None:
        if self.source.commit is None and (changed := self._watch.changed(set(paths))):
            raise CalibError(
                f"{changed[0]} has changed since {self.name} was opened. "
                "Run the command again when nothing writes to the dataset."
            )

    @cached_property
    def episodes(self) -> Sequence[Episode]:
        text = self.options.instruction or ""
        return [e if e.task.strip() else replace(e, task=text) for e in self.index.episodes]

    def choose_split(self, available: Sequence[str]) -> str:
        """The split that the user asked for, which by default is `train` or the only one."""
        split = self.options.split or (available[0] if len(available) == 1 else "train")
        if split not in available:
            raise CalibError(
                f"{self.source.label} has no split '{split}'. "
                f"Set dataset.split to one of: {', '.join(available)}."
            )
        return split

    def with_progress(self, items: Sequence[T], unit: str, verb: str = "Indexing") -> Iterator[T]:
        """Yield the items, and show a progress bar if going through them takes a while."""
        with progress(f"{verb} {self.name}", len(items), unit) as bar:
            for item in items:
                yield item
                bar.update()

    def reading(self, origin: str, *, whole: bool = False) -> AbstractContextManager[None]:
        """Turn what a parser raises into an error that names the file and the episode.

        `whole` is for files that every episode depends on, whose damage cannot be skipped.
        """
        return checks.naming_damage(self.source.label, origin, whole=whole)

    @contextmanager
    def tolerating(self, damaged: list[str]) -> Iterator[None]:
        """Under `on_error=skip`, note damage in `damaged` and carry on after the block."""
        try:
            yield
        except DamagedEpisodeError as error:
            if self.options.on_error == "fail":
                raise
            # An OSError may be temporary, so an index that met one is not cached.
            self._may_cache &= not any(isinstance(cause, OSError) for cause in checks.causes(error))
            damaged.append(error.args[0].removeprefix(f"{self.source.label}: "))
