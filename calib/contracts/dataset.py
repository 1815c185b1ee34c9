"""The dataset contract: list episodes cheaply, give signals as stored, decode only on request."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar, Literal, Self, TypeVar

import numpy as np

from calib.base.errors import CalibError, DamagedEpisodeError
from calib.base.notices import warn
from calib.base.options import Options, Plugin
from calib.contracts import checks
from calib.contracts.cameras import CameraRig, require_camera
from calib.contracts.conventions import CONVENTIONS, Convention
from calib.contracts.damage import blaming, causes
from calib.contracts.dataset_options import DatasetOptions, Keys
from calib.contracts.episodes import Episode, Index, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent, Watch, recall, remember
from calib.files.code import fingerprint_code
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.files.source import Source, open_source

__all__ = ["Dataset", "DatasetOptions", "Episode", "Index", "Keys", "Signal", "Signals"]

T = TypeVar("T")
Signal = Literal["state", "action"]
_FLIPPED_AXES = {"stored": (), "flip_vertical": (1,), "mirror": (2,), "rotate_180": (1, 2)}


class Dataset(Plugin, ABC):
    """A reader implements the abstract methods; the rest is what models and users call."""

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
        self._recent_signals: Recent[Signals] = Recent(2)
        self._recent_sizes: Recent[tuple[int, ...]] = Recent(8)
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

    def every_split(self) -> Sequence["Dataset"]:
        """Datasets that together hold each episode once, whichever split is in use."""
        return [self]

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
        key = (type(self).__qualname__, self.source.label, self.options.model_dump())
        index = recall("indexes", key, Index, self.cache_stamp)
        if index is None:
            index = self._build_index()
            if self._may_cache:
                remember("indexes", key, index, self.cache_stamp)
        return index

    def _scan(self) -> Index:
        """As in `_read`, a bare ValueError is a bug if none of several episodes gets past it."""

        def under(on_error: str) -> Dataset:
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

    @property
    def rig(self) -> CameraRig:
        return CameraRig(self.index.cameras, self.options.cameras)

    @property
    def cameras(self) -> list[str]:
        return self.rig.in_order() if self.options.cameras else list(self.index.cameras)

    @property
    def convention(self) -> Convention | None:
        name = self.options.convention or self.index.convention
        return CONVENTIONS[name] if name else None

    @property
    def fps(self) -> float | None:
        return self.options.fps or self.index.fps

    @property
    def orientation(self) -> str:
        """What `upright_images` does to the stored frames."""
        if self.options.orientation != "auto":
            return self.options.orientation
        named = filter(None, (self.options.convention, self.index.convention))
        return "rotate_180" if any(CONVENTIONS[name].upside_down for name in named) else "stored"

    def require_convention(self, user: str) -> Convention:
        if self.convention is None:
            raise CalibError(
                f"{user} must know what the gripper and rotation values of {self.name} mean. "
                f"Set dataset.convention to one of {', '.join(CONVENTIONS)} (docs/datasets.md)."
            )
        if doubt := self.convention.doubt(self.example().action):
            warn(f"{self.name} {doubt} Check dataset.convention.")
        return self.convention

    def signals(self, episode: int) -> Signals:
        """A row per stored step."""
        return self._recent_signals.get(episode, lambda: self._signals(self.episodes[episode]))

    def _signals(self, episode: Episode) -> Signals:
        signals = self._read(episode, episode.origin, self.read_signals)
        with self.reading(episode.origin):
            checks.check_signals(signals, episode.length)
        text = self.options.instruction or ""
        signals = replace(signals, task=[task if task.strip() else text for task in signals.task])
        if self.fps and (self.options.fps or signals.time is None):
            signals = replace(signals, time=signals.step / self.fps)
        return signals.interpreted(self.convention) if self.convention else signals

    def trajectory(self, episode: int) -> Signals:
        """A row per step in use, all finite: what samplers and models work from."""
        signals, listed = self.signals(episode), self.episodes[episode]
        with self.reading(listed.origin):
            checks.check_finite(signals)
        return signals.select(listed.steps) if listed.idle else signals

    def example(self) -> Signals:
        """One sound episode's signals, for checking their widths."""
        return self._first_sound(range(len(self.episodes)))

    def _first_sound(self, episodes: Iterable[int]) -> Signals:
        damaged: list[str] = []
        for episode in episodes:
            with self.tolerating(damaged):
                return self.signals(episode)
        raise CalibError(" ".join([f"No episode of {self.name} can be read.", *damaged[:1]]))

    def names(self, signal: Signal) -> list[str]:
        """A name for each column: the dataset's own, or else such as `action 3`."""
        every = range(len(self.episodes))
        values = getattr(self._first_sound(chain(filter(self.is_on_disk, every), every)), signal)
        width, own = 0 if values is None else values.shape[1], self.column_names(signal)
        if len(own) == len(set(own)) == width:
            return list(own)
        known = self.convention.names(signal, width) if self.convention else {}
        return [known.get(column, f"{signal} {column}") for column in range(width)]

    def images(self, episode: int, steps: Sequence[int], camera: str) -> Array:
        """uint8 [steps, H, W, 3], as stored."""
        listed, camera = self.episodes[episode], require_camera(str(camera), self.index.cameras)
        distinct = sorted(set(map(int, steps)))
        if not distinct or distinct[0] < 0 or distinct[-1] >= listed.length:
            raise IndexError(f"Episode {episode} has steps 0 to {listed.length - 1}, not {steps}.")
        origin = f"{listed.origin}, camera {camera}"
        read = self._read(
            listed, origin, lambda e: self.read_images(e, distinct if e is listed else [0], camera)
        )
        stored = dict(zip(distinct, read, strict=True))
        with self.reading(origin):
            frames = {step: checks.rgb_frame(frame, step) for step, frame in stored.items()}
            size = self._recent_sizes.get((episode, camera), lambda: frames[distinct[0]].shape[:2])
            for step, frame in frames.items():
                checks.check_size(frame, step, size)
        return np.stack([frames[step] for step in steps])

    def upright_images(self, episode: int, steps: Sequence[int], camera: str) -> Array:
        """The frames as models get them."""
        frames = self.images(episode, steps, camera)
        return np.ascontiguousarray(np.flip(frames, _FLIPPED_AXES[self.orientation]))

    def frame_size(self, episode: int, step: int, camera: str) -> tuple[int, int]:
        """Height and width of a camera's frames in an episode, found by decoding one of them."""
        height, width = self._recent_sizes.get(
            (episode, camera), lambda: self.images(episode, [step], camera).shape[1:3]
        )
        return height, width

    def episode_fingerprint(self, episode: int) -> str:
        """Equal for two copies of an episode, whichever split or file they are in."""
        signals = self.signals(episode)
        values = [
            v.astype("f4").tobytes() for v in (signals.state, signals.action) if v is not None
        ]
        return fingerprint(len(signals.step), values or self.episodes[episode].checksum)

    def with_split(self, split: str) -> Self:
        same = split == self.split
        return self if same else type(self)(self.options.model_copy(update={"split": split}))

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
