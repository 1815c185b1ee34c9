"""The dataset contract: list episodes cheaply, give signals as stored, decode only on request."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Self

import numpy as np

from calib.base.errors import CalibError
from calib.base.notices import warn
from calib.contracts import checks
from calib.contracts.cameras import CameraRig, require_camera
from calib.contracts.conventions import CONVENTIONS, Convention
from calib.contracts.dataset_options import DatasetOptions, Keys
from calib.contracts.dataset_reader import DatasetReader
from calib.contracts.episodes import Episode, Index, Signal, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.fingerprints import fingerprint

__all__ = ["Dataset", "DatasetOptions", "Episode", "Index", "Keys", "Signal", "Signals"]

_FLIPPED_AXES = {"stored": (), "flip_vertical": (1,), "mirror": (2,), "rotate_180": (1, 2)}
_SIGNAL_BYTES = 2**23  # A job asks for an episode several times: to choose, check and use it.
_OBJECT_BYTES = 2**14  # A generous guess at what Python adds to an episode's arrays.


class Dataset(DatasetReader):
    """What models and users call. A plugin implements the methods of `DatasetReader`."""

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        self._recent_signals: Recent[Signals] = Recent(_SIGNAL_BYTES, _held_bytes)
        self._recent_trajectory: Recent[Signals] = Recent(1)
        self._recent_sizes: Recent[tuple[int, ...]] = Recent(8)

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
        """A row per stored step. Like `trajectory`, it gives arrays that are the caller's own."""
        kept = self._recent_signals.get(episode, lambda: self._signals(self.episodes[episode]))
        return kept.copy()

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
        return self._recent_trajectory.get(episode, lambda: self._trajectory(episode)).copy()

    def _trajectory(self, episode: int) -> Signals:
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

    def every_split(self) -> Sequence["Dataset"]:
        """Datasets that together hold each episode once, whichever split is in use."""
        return [self]


def _held_bytes(signals: Signals) -> int:
    """A view holds the whole array that it is of."""
    owners = (a.base if isinstance(a.base, np.ndarray) else a for a in signals.arrays().values())
    return _OBJECT_BYTES + sum(a.nbytes for a in owners) + sum(map(len, signals.task))
