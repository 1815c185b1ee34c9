"""The dataset contract: list episodes cheaply, give signals as stored, decode only on request."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Literal, Self

import numpy as np

from calib.base.errors import CalibError, DamagedEpisodeError
from calib.base.notices import warn
from calib.base.spacing import evenly_spaced
from calib.contracts import checks
from calib.contracts.cameras import (
    CameraRig,
    published_as_bgr,
    require_camera,
    short_name,
)
from calib.contracts.conventions import CONVENTIONS, Convention
from calib.contracts.dataset_reader import DatasetOptions, DatasetReader, Keys
from calib.contracts.episodes import Episode, Index, Signal, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.fingerprints import fingerprint

__all__ = ["Dataset", "DatasetOptions", "Episode", "Index", "Keys", "Signal", "Signals"]

_FLIPPED_AXES = {"stored": (), "flip_vertical": (1,), "mirror": (2,), "rotate_180": (1, 2)}
_EPISODES_JUDGED = 100
_SIGNAL_BYTES = 2**23  # Signals are cached, since a job reads them to plan, check and use.
_OBJECT_BYTES = 2**14  # An upper estimate of Python's overhead for one episode's signals.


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
        self._require_gripper_of(self.convention)
        return self.convention

    def _require_gripper_of(self, convention: Convention) -> None:
        """A convention is refused if the columns' names or the gripper's values contradict it."""
        if (gripper := convention.gripper) is None:
            return
        names, is_state = self.names(gripper.signal), gripper.signal == "state"
        if len(names) != (convention.state_width if is_state else convention.action_width):
            return
        named = [column for column, name in enumerate(names) if "gripper" in name.lower()]
        if len(named) == len(gripper.columns) and tuple(named) != gripper.columns:
            raise CalibError(
                f"The {gripper.signal} of {self.name} has {names[named[0]]} in column {named[0]}, "
                f"and the convention {convention.name} has it in column {gripper.columns[0]}. "
                f"Correct dataset.convention, or order the keys with dataset.{gripper.signal}."
            )
        if is_state or len(gripper.columns) > 1:
            return
        expected = min(gripper.open, gripper.closed)
        if (lowest := self.gripper_floor(gripper.columns[0])) in (None, expected):
            return
        doubt = (
            f"{self.name} has gripper values from {lowest}, and those of {convention.name} start "
            f"at {expected}. Check dataset.convention"
        )
        # Under openx nothing is converted, so a policy may have been trained on these values.
        if self.options.convention not in (None, "openx"):
            raise CalibError(f"{doubt}: openx takes the actions as they are stored.")
        warn(f"{doubt}.")

    def gripper_floor(self, column: int) -> Literal[-1, 0] | None:
        """The lower end of a gripper's range, -1 or 0, or None if its values stay near 1.

        The gripper may never move in one episode, so many episodes are read.
        """
        spread = evenly_spaced(range(len(self.episodes)), _EPISODES_JUDGED)
        lowest = 1.0
        for episode in sorted(spread, key=self.is_on_disk, reverse=True):
            if lowest < -0.5 or (lowest < 0.5 and not self.is_on_disk(episode)):
                break
            with suppress(DamagedEpisodeError):  # Damage is reported where the episode is used.
                action = self.signals(episode).action
                if action is not None and column < action.shape[1]:
                    lowest = min(lowest, float(action[:, column].min(initial=1)))
        return -1 if lowest < -0.5 else 0 if lowest < 0.5 else None

    @property
    def bgr_cameras(self) -> list[str]:
        """The cameras whose red and blue `upright_images` swaps."""
        chosen, cameras = self.options.bgr, self.index.cameras
        if isinstance(chosen, list):
            return [require_camera(name, cameras, "bgr") for name in chosen]
        return list(cameras) if chosen else []

    def colour_doubt(self, cameras: Iterable[str]) -> str | None:
        """A warning if the frames may be BGR. Corrected copies keep the name, so calib cannot
        know."""
        suspects = published_as_bgr(self.known_as(), dict.fromkeys(cameras))
        if self.options.bgr is not None or not suspects:
            return None
        names = ",".join(map(short_name, suspects))
        return (
            f"Open-X stores {names} in BGR, so red and blue may be swapped. If they are, add "
            f"'dataset.bgr=[{names}]'. For a copy that is RGB already, as those prepared for "
            "OpenVLA are, add dataset.bgr=false."
        )

    def signals(self, episode: int) -> Signals:
        """An episode's signals at every stored step. The caller may change the arrays."""
        kept = self._recent_signals.get(episode, lambda: self._signals(self.episodes[episode]))
        return kept.copy()

    def _signals(self, episode: Episode) -> Signals:
        with self.reading(episode.origin):
            signals = self.read_signals(episode)
            checks.check_signals(signals, episode.length)
        text = self.options.instruction or ""
        signals = replace(signals, task=[task if task.strip() else text for task in signals.task])
        if self.fps and (self.options.fps or signals.time is None):
            signals = replace(signals, time=signals.step / self.fps)
        return signals.interpreted(self.convention) if self.convention else signals

    def trajectory(self, episode: int) -> Signals:
        """The signals without idle steps, checked to be finite. Samplers and models use these."""
        return self._recent_trajectory.get(episode, lambda: self._trajectory(episode)).copy()

    def _trajectory(self, episode: int) -> Signals:
        signals, listed = self.signals(episode), self.episodes[episode]
        with self.reading(listed.origin):
            checks.check_finite(signals)
        return signals.select(listed.steps) if listed.idle else signals

    def example(self) -> Signals:
        """The signals of the first undamaged episode, for checking their widths."""
        return self._first_undamaged(range(len(self.episodes)))

    def _first_undamaged(self, episodes: Iterable[int]) -> Signals:
        damaged: list[str] = []
        for episode in episodes:
            with self.tolerating(damaged):
                return self.signals(episode)
        raise CalibError(" ".join([f"No episode of {self.name} can be read.", *damaged[:1]]))

    def names(self, signal: Signal) -> list[str]:
        """A name for each column: the dataset's own, or else such as `action 3`."""
        every = range(len(self.episodes))
        values = getattr(
            self._first_undamaged(chain(filter(self.is_on_disk, every), every)), signal
        )
        width, own = 0 if values is None else values.shape[1], self.column_names(signal)
        if len(own) == len(set(own)) == width:
            return list(own)
        known = self.convention.names(signal, width) if self.convention else {}
        return [known.get(column, f"{signal} {column}") for column in range(width)]

    def images(self, episode: int, steps: Sequence[int], camera: str) -> Array:
        """A camera's frames as they are stored: uint8 [steps, H, W, 3]."""
        listed, camera = self.episodes[episode], require_camera(str(camera), self.index.cameras)
        distinct = sorted(set(map(int, steps)))
        if not distinct or distinct[0] < 0 or distinct[-1] >= listed.length:
            raise IndexError(f"Episode {episode} has steps 0 to {listed.length - 1}, not {steps}.")
        with self.reading(f"{listed.origin}, camera {camera}"):
            stored = zip(distinct, self.read_images(listed, distinct, camera), strict=True)
            frames = {step: checks.rgb_frame(frame, step) for step, frame in stored}
            size = self._recent_sizes.get((episode, camera), lambda: frames[distinct[0]].shape[:2])
            for step, frame in frames.items():
                checks.check_size(frame, step, size)
        return np.stack([frames[step] for step in steps])

    def upright_images(self, episode: int, steps: Sequence[int], camera: str) -> Array:
        """The frames as models get them: the right way up, and in RGB."""
        frames, axes = self.images(episode, steps, camera), _FLIPPED_AXES[self.orientation]
        is_bgr = require_camera(str(camera), self.index.cameras) in self.bgr_cameras
        flipped = np.flip(frames, (*axes, 3) if is_bgr else axes)
        if is_bgr or 2 in axes:
            # numpy would copy three bytes at a time. A channel at a time is several times as fast.
            return np.stack([flipped[..., channel] for channel in range(3)], axis=-1)
        return np.ascontiguousarray(flipped)

    def frame_size(self, episode: int, step: int, camera: str) -> tuple[int, int]:
        """Height and width of a camera's frames in an episode, found by decoding one of them."""
        height, width = self._recent_sizes.get(
            (episode, camera), lambda: self.images(episode, [step], camera).shape[1:3]
        )
        return height, width

    def episode_fingerprint(self, episode: int) -> str:
        """A hash that is equal for two copies of an episode, whichever split or file they are in.

        It covers the state and the actions. If those are constant they cannot tell episodes apart,
        so three frames of each camera are hashed too.
        """
        signals, listed = self.signals(episode), self.episodes[episode]
        recorded = [v.astype("f4") for v in (signals.state, signals.action) if v is not None]
        content = [values.tobytes() for values in recorded] or listed.checksum
        if any((v != v[:1]).any() for v in recorded) or (listed.checksum and not recorded):
            return fingerprint(listed.length, content)
        steps = evenly_spaced(range(listed.length), 3)
        with suppress(DamagedEpisodeError):  # Damage in a step that no sample uses is no error.
            if seen := [self.images(episode, steps, c).tobytes() for c in self.rig.in_order()]:
                return fingerprint(listed.length, content, seen)
        return fingerprint(listed.length, content, self.index.fingerprint, episode)

    def with_split(self, split: str) -> Self:
        same = split == self.split
        return self if same else type(self)(self.options.model_copy(update={"split": split}))

    def every_split(self) -> list[Self]:
        """Datasets that together hold each episode once, whichever split is in use."""
        return [self.with_split(split) for split in self.split_names or [self.split]]


def _held_bytes(signals: Signals) -> int:
    """The memory that the signals keep alive. A NumPy view counts as its whole base array."""
    owners = (a.base if isinstance(a.base, np.ndarray) else a for a in signals.arrays().values())
    return _OBJECT_BYTES + sum(a.nbytes for a in owners) + sum(map(len, signals.task))
