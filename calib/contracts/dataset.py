"""The dataset contract: list episodes cheaply, give signals as stored, decode only on request."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from calib.base.errors import CalibError, DamagedDataError, DamagedEpisodeError, suggest
from calib.base.notices import warn
from calib.base.options import Options, Plugin
from calib.contracts.cameras import CameraRig, require_camera
from calib.contracts.conventions import CONVENTIONS, Convention
from calib.contracts.episodes import Episode, Index, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent, cached, file_stamp
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.files.source import Source, open_source

Keys = Annotated[list[str], Field(min_length=1)]
_FLIPPED_AXES = {"stored": (), "flip_vertical": (1,), "mirror": (2,), "rotate_180": (1, 2)}
_READ_ERRORS = (
    OSError,
    ValueError,
    ArithmeticError,
    LookupError,
    TypeError,
    AttributeError,
    EOFError,
    RuntimeError,
)


class DatasetOptions(Options):
    locations = frozenset({"path", "revision"})

    path: str | None = None
    revision: str | None = None
    name: str | None = None
    split: str | None = None
    cameras: Keys | Annotated[dict[str, str], Field(min_length=1)] | None = None
    state: Keys | None = None
    action: Keys | None = None
    instruction: str | None = None
    fps: PositiveFloat | None = None
    convention: str | None = None
    orientation: Literal["auto", "stored", "rotate_180", "flip_vertical", "mirror"] = "auto"
    chunk: PositiveInt | None = None
    on_error: Literal["fail", "skip"] = "fail"

    @field_validator("cameras", "state", "action", mode="before")
    @classmethod
    def _one_key_is_a_list(cls, value: object) -> object:
        return [value] if isinstance(value, str | int) else value

    @field_validator("convention")
    @classmethod
    def _known_convention(cls, name: str | None) -> str | None:
        if name is not None and name not in CONVENTIONS:
            raise ValueError(suggest(name, CONVENTIONS))
        return name


class Dataset(Plugin, ABC):
    """A reader implements the abstract methods; the rest is what models and users call."""

    options: DatasetOptions
    fetches_lazily: ClassVar[bool] = False
    """Whether, on the hub, `files` leaves some out. The commit then stands for those."""

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        self.source = self.open_source()
        self.name = options.name or Path(self.source.label).name
        self.split = "train"
        self._recent_signals: Recent[Signals] = Recent(2)
        self._recent_sizes: Recent[tuple[int, ...]] = Recent(8)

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

    def columns(self, signal: Literal["state", "action"]) -> dict[str, int]:
        """The stored keys that were joined to make a signal, with their widths, if known."""
        return {}

    def every_split(self) -> Sequence["Dataset"]:
        """Datasets that together hold each episode once, whichever split is in use."""
        return [self]

    def is_on_disk(self, episode: int) -> bool:
        """Whether an episode's signals can be read without a download."""
        return True

    @cached_property
    def index(self) -> Index:
        files = self.files()

        def build() -> Index:
            index = self.scan()
            listing = [(e.task, e.length, e.idle, e.checksum) for e in index.episodes]
            unseen = self.source.commit if self.fetches_lazily else None
            index.fingerprint = fingerprint(fingerprint_files(files), listing, unseen)
            return index

        key = (type(self).__qualname__, self.source.label, self.options.model_dump())
        return cached("indexes", key, Index, build, f"{file_stamp(files)} {self.source.commit}")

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
        with self.reading(episode.origin):
            signals = self.read_signals(episode)
            lengths = {name: len(rows) for name, rows in signals.arrays().items()}
            for name, length in {**lengths, "task": len(signals.task)}.items():
                if length != episode.length:
                    raise DamagedDataError(f"{name} has {length} rows for {episode.length} steps.")
        text = self.options.instruction or ""
        signals = replace(signals, task=[task if task.strip() else text for task in signals.task])
        if self.fps and (self.options.fps or signals.time is None):
            signals = replace(signals, time=signals.step / self.fps)
        return signals.interpreted(self.convention) if self.convention else signals

    def trajectory(self, episode: int) -> Signals:
        """A row per step in use, all finite: what samplers and models work from."""
        signals, listed = self.signals(episode), self.episodes[episode]
        with self.reading(listed.origin):
            for name, values in signals.arrays().items():
                if not np.isfinite(values).all():
                    step = np.argwhere(~np.isfinite(values))[0, 0]
                    raise DamagedDataError(f"its {name} is NaN or infinite at step {step}.")
        return signals.select(listed.steps) if listed.idle else signals

    def example(self) -> Signals:
        """One sound episode's signals, for checking their widths."""
        for episode in range(len(self.episodes)):
            with self.tolerating([]):
                return self.signals(episode)
        raise CalibError(f"No episode of {self.name} can be read. Restore its files.")

    def images(self, episode: int, steps: Sequence[int], camera: str) -> Array:
        """uint8 [steps, H, W, 3], as stored."""
        listed, camera = self.episodes[episode], require_camera(str(camera), self.index.cameras)
        distinct = sorted(set(map(int, steps)))
        if not distinct or distinct[0] < 0 or distinct[-1] >= listed.length:
            raise IndexError(f"Episode {episode} has steps 0 to {listed.length - 1}, not {steps}.")
        with self.reading(f"{listed.origin}, camera {camera}"):
            frames = dict(zip(distinct, self.read_images(listed, distinct, camera), strict=True))
            return np.stack([frames[step] for step in steps])

    def upright_images(self, episode: int, steps: Sequence[int], camera: str) -> Array:
        """The frames as models get them."""
        frames = self.images(episode, steps, camera)
        return np.ascontiguousarray(np.flip(frames, _FLIPPED_AXES[self.orientation]))

    def frame_size(self, episode: int, step: int, camera: str) -> tuple[int, int]:
        """Height and width of a camera's frames in an episode, found by decoding one of them."""
        shape = self._recent_sizes.get(
            (episode, camera), lambda: self.images(episode, [step], camera).shape
        )
        return shape[1], shape[2]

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

    @contextmanager
    def reading(self, origin: str, *, whole: bool = False) -> Iterator[None]:
        """Turn whatever a parser raises into an error that names the file and the episode.

        `whole` is for files that every episode depends on, whose damage cannot be skipped.
        """
        try:
            yield
        except DamagedEpisodeError:
            raise
        except (DamagedDataError, *_READ_ERRORS) as error:
            cause = str(error) if isinstance(error, DamagedDataError) else f"{error!r}."
            message = f"{self.source.label}: {origin}: {cause}"
            if whole:
                raise DamagedDataError(f"{message} Restore the file.") from error
            raise DamagedEpisodeError(message) from error

    @contextmanager
    def tolerating(self, damaged: list[str]) -> Iterator[None]:
        """Under `on_error=skip`, note damage in `damaged` and carry on after the block."""
        try:
            yield
        except DamagedEpisodeError as error:
            if self.options.on_error == "fail":
                raise
            damaged.append(error.args[0].removeprefix(f"{self.source.label}: "))
