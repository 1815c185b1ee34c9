"""RLBench demos from the original, the PerAct and the bimanual fork."""

import posixpath
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.checks import parsing
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signal, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.fingerprints import fingerprint, fingerprint_files
from calib.files.source import Source
from calib.plugins.datasets.columns import in_number_order, joined, require_keys
from calib.plugins.datasets.images import decode_rgb
from calib.plugins.datasets.pickles import Record, load_pickle, numbers

_STEPS = "low_dim_obs.pkl"
_DESCRIPTIONS = "variation_descriptions.pkl"
_OLD_NAMES = {"gripper_pose": "end_effector_pose", "gripper_open": "end_effector_open"}
_SIMULATOR_FPS = 20.0
_STATE = ("gripper_pose", "gripper_open")
_STATE_NAMES = ("x", "y", "z", "qx", "qy", "qz", "qw", "gripper")
Fields = dict[str, Any]


class RLBench(Dataset):
    """An episode's address is its folder. With two arms, the right one comes first."""

    fetches_lazily = True

    def __init__(self, options: DatasetOptions) -> None:
        super().__init__(options)
        folders = _episode_folders(self.source)
        if not folders:
            raise CalibError(
                f"{self.source.label} holds no {_STEPS}. Point dataset.path at the folder of "
                "tasks, or at one task."
            )
        tops = sorted({folder.split("/")[0] for folder in folders})
        has_splits = set(tops) <= {"train", "val", "test"}
        self.split = self.choose_split(tops if has_splits else ["train"])
        self._folders = [f for f in folders if not has_splits or f.split("/")[0] == self.split]
        self._recent: Recent[list[Fields]] = Recent(2)

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_episode_folders(source))

    def files(self) -> list[Path]:
        """The images are too many to list, so `episode_fingerprint` hashes those that are used."""
        names = [posixpath.join(folder, _STEPS) for folder in self._folders]
        names += filter(None, map(self._descriptions, self._folders))
        return [self.source.path(name) for name in (*names, *self._first_pictures().values())]

    def episode_files(self, episode: Episode) -> list[Path]:
        names = (posixpath.join(episode.origin, _STEPS), self._descriptions(episode.origin))
        return [*map(self.source.path, filter(None, names)), *self._pictures(episode)]

    @cached_property
    def cache_stamp(self) -> str:
        return fingerprint(super().cache_stamp, self._without_steps())

    def scan(self) -> Index:
        index = Index(
            cameras=list(self._first_pictures()), convention="rlbench", fps=_SIMULATOR_FPS
        )
        index.missing = [posixpath.join(folder, _STEPS) for folder in self._without_steps()]
        for folder in self.with_progress(self._folders, "episode"):
            with self.tolerating(index.damaged), self.reading(folder):
                length = len(self._observations(folder))
                index.episodes.append(Episode(self._task(folder), length, folder, (folder,)))
        return index

    @parsing(_STEPS)
    def read_signals(self, episode: Episode) -> Signals:
        observations = self._observations(episode.origin)
        arms = [
            [o[side].fields for side in ("right", "left")] if "right" in o else [o]
            for o in observations
        ]

        def field(name: str) -> Array | None:
            """One field of the observations as [steps, arms, …], or None if any step lacks it."""
            values = [
                [arm.get(name, arm.get(_OLD_NAMES.get(name, name))) for arm in step]
                for step in arms
            ]
            if any(value is None for step in values for value in step):
                return None
            return np.array([[numbers(value) for value in step] for step in values], np.float64)

        def signal(keys: Sequence[str]) -> Array | None:
            parts = [part for key in keys if (part := field(key)) is not None]
            if not keys or len(parts) < len(keys):
                return None
            return joined([np.concatenate([np.atleast_3d(part) for part in parts], axis=2)])

        options, known = self.options, arms[0][0]
        state = require_keys(options.state or (), known, "state") or _STATE
        return Signals(
            np.arange(episode.length),
            [episode.task] * episode.length,
            signal(state),
            signal(require_keys(options.action or (), known, "action")),
            pose=field("gripper_pose"),
            gripper=field("gripper_open"),
            fingers=field("gripper_joint_positions"),
            joint_velocities=signal(["joint_velocities"]),
        )

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        folder = episode.origin
        if surplus := self._find(folder, camera, "rgb", episode.length):
            raise DamagedDataError(
                f"{surplus} lies past its {episode.length} steps, so its images are not numbered "
                "from 0, or are those of another demo."
            )
        return [self._picture(folder, camera, "rgb", step) for step in steps]

    def column_names(self, signal: Signal) -> Sequence[str]:
        state = self.example().state
        if signal == "action" or self.options.state or state is None:
            return ()
        sides = ("right ", "left ") if state.shape[1] > len(_STATE_NAMES) else ("",)
        return [side + name for side in sides for name in _STATE_NAMES]

    def depth(self, episode: int, step: int, camera: str) -> Array | None:
        folder = self.episodes[episode].origin
        if not self.source.walk(posixpath.join(folder, f"{camera}_depth"), depth=1):
            return None
        with self.reading(folder), parsing(_STEPS):
            packed = self._picture(folder, camera, "depth", step) @ np.array([65536, 256, 1])
            near, far = (self._misc(folder, step, camera, key) for key in ("near", "far"))
            metres: Array = near + packed / (2**24 - 1) * (far - near)
        return metres

    def camera_matrices(self, episode: int, step: int, camera: str) -> tuple[Array, Array]:
        folder = self.episodes[episode].origin
        with self.reading(folder), parsing(_STEPS):
            intrinsics = self._misc(folder, step, camera, "intrinsics")
            return intrinsics, self._misc(folder, step, camera, "extrinsics")

    def episode_fingerprint(self, episode: int) -> str:
        pictures = self._pictures(self.episodes[episode])
        self._watch.add(pictures)
        return fingerprint(super().episode_fingerprint(episode), fingerprint_files(pictures))

    def _pictures(self, episode: Episode) -> list[Path]:
        names = () if self.source.commit else self.source.walk(episode.origin, depth=2)
        return [self.source.path(name) for name in names if re.search("_(rgb|depth)/", name)]

    def _without_steps(self) -> list[str]:
        """The episode folders that lack their `low_dim_obs.pkl`."""
        last = self._folders[-1]
        if self.source.commit or not last:
            return []
        parents, known = dict.fromkeys(map(posixpath.dirname, self._folders)), set(self._folders)
        root = Path(self.source.label)
        found = (posixpath.join(p, f.name) for p in parents for f in (root / p).glob("episode*/"))
        return in_number_order(f for f in found if f not in known and f[-1].isdigit())

    @parsing(_STEPS)
    def _observations(self, folder: str) -> list[Fields]:
        def read() -> list[Fields]:
            demo = load_pickle(self.source.path(posixpath.join(folder, _STEPS)))
            steps = demo.fields["_observations"] if isinstance(demo, Record) else demo
            if not steps:
                raise DamagedDataError(f"{_STEPS} holds no steps.")
            return [step.fields for step in steps]

        return self._recent.get(folder, read)

    def _misc(self, folder: str, step: int, camera: str, key: str) -> Array:
        misc, name = self._observations(folder)[step].get("misc") or {}, f"{camera}_camera_{key}"
        if name not in misc:
            raise DamagedDataError(f"{_STEPS} does not record {name}.")
        return numbers(misc[name])

    def _picture(self, folder: str, camera: str, kind: str, step: int) -> Array:
        if (name := self._find(folder, camera, kind, step)) is None:
            name = posixpath.join(folder, f"{camera}_{kind}", f"{step}.png")
            raise DamagedDataError(f"the image {name} (or {kind}_{step:04d}.png) is missing.")
        try:
            return decode_rgb(self.source.path(name).read_bytes())
        except DamagedDataError as error:
            raise DamagedDataError(f"{name}: {error}") from None

    def _find(self, folder: str, camera: str, kind: str, step: int) -> str | None:
        files = (f"{step}.png", f"{kind}_{step:04d}.png")
        names = (posixpath.join(folder, f"{camera}_{kind}", file) for file in files)
        return next(filter(self.source.has, names), None)

    def _first_pictures(self) -> dict[str, str]:
        """One picture of each camera, in the first episode that has any."""
        for folder in self._folders:
            names = reversed(self.source.walk(folder, depth=2))
            matches = (re.search(r"([^/]+)_rgb/[^/]+\.png$", name) for name in names)
            if found := {match[1]: match.string for match in matches if match}:
                return dict(sorted(found.items()))
        return {}

    def _descriptions(self, folder: str) -> str | None:
        variation = posixpath.dirname(posixpath.dirname(folder))
        names = (posixpath.join(place, _DESCRIPTIONS) for place in (folder, variation))
        return next(filter(self.source.has, names), None)

    def _task(self, folder: str) -> str:
        """The instruction. Old generators pickled an observation here by mistake, which gives
        none."""
        name = self._descriptions(folder)
        texts = load_pickle(self.source.path(name)) if name else None
        first = texts[0] if isinstance(texts, list | tuple) and texts else texts
        return first if isinstance(first, str) else ""


def _episode_folders(source: Source) -> list[str]:
    """Find the episodes level by level, so that the image folders below them are never listed."""
    for depth in range(1, 7):
        names = (name for name in source.walk(depth=depth) if posixpath.basename(name) == _STEPS)
        if folders := in_number_order(map(posixpath.dirname, names)):
            every = set(folders)
            return [folder for folder in folders if not _is_leftover(folder, every)]
    return []


def _is_leftover(folder: str, folders: set[str]) -> bool:
    """RLBench reads `episode3`, and never an `episode3_old` beside it."""
    original = re.match(r"(.*/)?episode\d+(?=[^/\d][^/]*$)", folder)
    return original is not None and original[0] in folders
