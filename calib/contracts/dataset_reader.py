"""What a dataset's reader implements, and the index of episodes that is built and kept from it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import ClassVar, TypeVar

from calib.base.errors import CalibError, DamagedEpisodeError
from calib.base.options import Options, Plugin
from calib.contracts import checks
from calib.contracts.damage import blaming, causes
from calib.contracts.dataset_options import DatasetOptions
from calib.contracts.episodes import Episode, Index, Signal, Signals
from calib.files.arrays import Array
from calib.files.cache import Watch, recall, remember
from calib.files.checksums import fingerprint_contents
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.files.source import Source, open_source

T = TypeVar("T")


class DatasetReader(Plugin, ABC):
    """The half of `Dataset` that faces the files. A plugin subclasses `Dataset`."""

    options: DatasetOptions
    fetches_lazily: ClassVar[bool] = False
    """Whether, on the hub, `files` leaves some out. The commit then stands for those."""

    def __init__(self, options: DatasetOptions) -> None:
        if not isinstance(options, DatasetOptions):
            raise CalibError(f"The options of {type(self).__name__} must be DatasetOptions.")
        super().__init__(options)
        self.source = self.open_source()
        self.name = options.name or Path(self.source.label).name.encode(errors="replace").decode()
        self.split = "train"
        self._watch = Watch()
        self._may_cache = True

    @classmethod
    def options_class(cls) -> type[Options]:
        options = super().options_class()
        if not issubclass(options, DatasetOptions):
            raise CalibError(
                f"{options.__name__}, the options of the reader {cls.__name__}, must be a subclass "
                "of calib.contracts.dataset.DatasetOptions, which has the keys of every dataset."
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
        """uint8 [H, W, 3] frames as stored, for distinct steps in rising order."""

    def depth(self, episode: int, step: int, camera: str) -> Array | None:
        """[H, W] in metres, if the camera recorded depth."""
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
        """`mean`, `std`, `min` and `max` over every split, if the metadata spares a download."""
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
        """Changes with the files and the reader's code. Valid on this machine only."""
        files = self._watch.add(self._files)
        return fingerprint(files, self.source.commit, fingerprint_code(type(self)))

    @cached_property
    def index(self) -> Index:
        options = self.options.model_dump(exclude={"bgr", "column_order"})  # No reader uses them.
        key = (type(self).__qualname__, self.source.label, options)
        index = recall("indexes", key, Index, self.cache_stamp)
        if index is None:
            index = self._build_index()
            if self._may_cache:
                remember("indexes", key, index, self.cache_stamp)
        return index

    def _scan(self) -> Index:
        """As in `_read`, a bare ValueError is a bug if none of several episodes gets past it."""

        def under(on_error: str) -> DatasetReader:
            return type(self)(self.options.model_copy(update={"on_error": on_error}))

        try:
            index = self.scan()
        except DamagedEpisodeError as error:
            if type(cause := error.__cause__) is not ValueError:
                raise
            if (rest := under("skip").scan()).episodes or len(rest.damaged) < 2:
                raise
            cause.add_note(f"The reader raised this, and finds no episode in {self.source.label}.")
            raise cause from None
        if self.options.on_error == "skip" and index.damaged and not index.episodes:
            with suppress(CalibError):
                under("fail")._scan()
        return index

    def _build_index(self) -> Index:
        index, sound = self._scan(), []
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
        """A hash of every byte that these episodes are read from. The index's fingerprint only
        samples a large dataset, so it cannot vouch for a result that is reused."""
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
        """The split asked for; by default `train`, or the only one."""
        split = self.options.split or (available[0] if len(available) == 1 else "train")
        if split not in available:
            raise CalibError(
                f"{self.source.label} has no split '{split}'. "
                f"Set dataset.split to one of: {', '.join(available)}."
            )
        return split

    def _read(self, episode: Episode, origin: str, read: Callable[[Episode], T]) -> T:
        """A bare ValueError is a bad value or a bug. It is a bug if other episodes raise it too."""
        try:
            with self.reading(origin):
                return read(episode)
        except DamagedEpisodeError as error:
            cause = error.__cause__
            if type(cause) is not ValueError:
                raise
            others = [e for e in self.episodes[:: len(self.episodes) // 4 + 1] if e is not episode]
            if not others or any(_succeeds(read, other) for other in others):
                raise
        cause.add_note(f"The reader raised this on {origin}, and fails on other episodes too.")
        raise cause

    def reading(self, origin: str, *, whole: bool = False) -> AbstractContextManager[None]:
        """Turn what a parser raises into an error that names the file and the episode.

        `whole` is for files that every episode depends on, whose damage cannot be skipped.
        """
        return blaming(self.source.label, origin, whole=whole)

    @contextmanager
    def tolerating(self, damaged: list[str]) -> Iterator[None]:
        """Under `on_error=skip`, note damage in `damaged` and carry on after the block."""
        try:
            yield
        except DamagedEpisodeError as error:
            if self.options.on_error == "fail":
                raise
            # What the system said of a file may not hold next time.
            self._may_cache &= not any(isinstance(cause, OSError) for cause in causes(error))
            damaged.append(error.args[0].removeprefix(f"{self.source.label}: "))


def _succeeds(read: Callable[[Episode], object], episode: Episode) -> bool:
    with suppress(Exception):
        read(episode)
        return True
    return False
