"""Raw LIBERO and robomimic files, in which `/data/demo_<n>` is an episode."""

import json
import math
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.contracts.checks import parsing
from calib.contracts.dataset import Dataset, DatasetOptions, Episode, Index, Signal, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.fingerprints import fingerprint
from calib.files.source import Source
from calib.plugins.datasets.columns import (
    first_present,
    in_number_order,
    joined,
    part_names,
    require_keys,
)
from calib.plugins.datasets.images import UNREAD_CAMERAS, is_camera_view, require_image_size

_LIBERO_STATE = ["obs/ee_states", "obs/gripper_states"]
_ARM = ("eef_pos", "eef_quat", "gripper_qpos")
# RoboCasa's `robot0_base_to_eef_pos` is the same arm again, seen from its base.
_ARM_POSITION = re.compile(r"(obs/robot\d+_(?:right_|left_)?)eef_pos")
_LIBERO_FPS = 20.0
_IDLE_NORM = 1e-4
_PAIRINGS = {
    "stored": "Observations are paired with the action of their own row. Raw LIBERO records the "
    "observation after that action; dataset.pairing=next takes the following one.",
    "next": "Observations are paired with the action of the next row.",
}


class Hdf5Options(DatasetOptions):
    drop_idle: bool = False
    pairing: Literal["stored", "next"] = "stored"


class Hdf5Files:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._open: Recent[h5py.File] = Recent(4)

    def node(self, name: str, path: str) -> Any:
        node = self._open.get(name, lambda: h5py.File(self._source.path(name), "r", locking=False))
        for key in filter(None, path.split("/")):
            node = self.child(name, node, key)
        return node

    def child(self, name: str, group: h5py.Group, key: str) -> Any:
        """HDF5 has three ways to link to other files, and all are refused."""
        if (link := group.get(key, getlink=True)) is None:
            raise DamagedDataError(f"{posixpath.join(group.name, key)} is missing.")
        node = group[key] if isinstance(link, h5py.HardLink) else None
        if node is None or getattr(node, "external", None) or getattr(node, "is_virtual", False):
            raise CalibError(
                f"{posixpath.join(group.name, key)} in {name} is a link, which could lead outside "
                "the dataset's folder. Store the data itself, for example with h5repack."
            )
        return node

    def layout(self, name: str) -> Literal["demos", "aloha", "other"]:
        """The file's layout. An unreadable file counts as `demos`, so that indexing names the
        damage."""
        try:
            with parsing(name):
                keys = list(self.node(name, ""))
                if "data" not in keys:
                    return "aloha" if "observations" in keys and "action" in keys else "other"
                data = self.node(name, "data")
                if not isinstance(data, h5py.Group):
                    return "other"
                demos = (self._is_demo(name, key) for key in data)
                return "demos" if not len(data) or any(demos) else "other"
        except (OSError, DamagedDataError):
            return "demos"

    def _is_demo(self, name: str, key: str) -> bool:
        node = self.node(name, f"data/{key}")
        return isinstance(node, h5py.Group) and ("demo" in key or "actions" in list(node))


def read_array(array: h5py.Dataset) -> Array:
    limits.require_within(array.nbytes, limits.DECOMPRESSED_BYTES, f"The size of {array.name}")
    return np.asarray(array[()])


class Hdf5(Dataset):
    """An episode's address is its file and its demo. A split is one of robomimic's masks."""

    options: Hdf5Options

    def __init__(self, options: Hdf5Options) -> None:
        super().__init__(options)
        self._names = _hdf5_names(self.source)
        if not self._names:
            raise CalibError(f"{self.source.label} holds no .hdf5 file. Correct dataset.path.")
        self._store = Hdf5Files(self.source)
        self.name, self.split = self.name.removesuffix(".hdf5"), options.split or "all"
        self.split_names = ["all"]

    @staticmethod
    def recognises(source: Source) -> bool:
        """The layout is checked, since other programs keep weights and logs in HDF5 files too."""
        names, files = _hdf5_names(source), Hdf5Files(source)
        return any(source.commit or files.layout(name) != "other" for name in names)

    def files(self) -> list[Path]:
        return [self.source.path(name) for name in self._names]

    def episode_files(self, episode: Episode) -> list[Path]:
        return [self.source.path(str(episode.address[0]))]

    def scan(self) -> Index:
        index, layouts = Index(), {name: self._store.layout(name) for name in self._names}
        others = [name for name, layout in layouts.items() if layout != "demos"]
        if len(others) == len(layouts):
            kind = "ALOHA's" if "aloha" in layouts.values() else "another"
            raise CalibError(
                f"{self.source.label}: {shortlist(others, 3)} is in {kind} layout, and calib reads "
                "only the HDF5 files of LIBERO and robomimic, with /data/demo_<n>. Convert it to "
                "LeRobot or RLDS, or write a reader (docs/plugins.md)."
            )
        if others:
            index.warnings.append(f"Left out, being in another layout: {shortlist(others)}.")
        for name in (name for name, layout in layouts.items() if layout == "demos"):
            with self.tolerating(index.damaged), self.reading(f"{name}, all its episodes"):
                for demo in self._demos(name, index):
                    with self.tolerating(index.damaged), self.reading(f"{name}, {demo}"):
                        self._scan_demo(name, demo, index)
        index.warnings = list(dict.fromkeys(index.warnings))
        if index.convention == "libero_raw" or self.options.pairing == "next":
            index.notes.append(_PAIRINGS[self.options.pairing])
        if self.options.drop_idle:
            idle = sum(len(episode.idle) for episode in index.episodes)
            index.notes.append(f"{idle} idle steps are left out.")
        return index

    @parsing("the demo")
    def _scan_demo(self, name: str, demo: str, index: Index) -> None:
        data, arrays = self._store.node(name, "data"), self._arrays(name, demo)
        actions, state = self._actions(arrays), _usual_state(arrays)
        is_libero = _is_libero(arrays)
        if is_libero:
            # LIBERO's frames are upside down, unless the file names another image convention.
            usual = _text(data.attrs.get("macros_image_convention", "opengl")) == "opengl"
            convention = "libero_raw" if usual else None
        else:
            has_one_arm = state == [f"obs/robot0_{part}" for part in _ARM]
            convention = "robomimic" if has_one_arm and actions.shape[1] == 7 else None
        rate = self._rate(name, arrays)
        if not index.episodes:
            index.fps, index.convention = rate, convention
        elif convention != index.convention:
            raise CalibError(
                f"{name} follows another convention ({convention}) than the files before it "
                f"({index.convention}). Keep each kind in its own folder, and use dataset=mixture."
            )
        if rate != index.fps:
            index.fps = None  # The files differ, so each episode gets its times from its own.
        counted = self._store.node(name, f"data/{demo}").attrs.get("num_samples", len(actions))
        if int(counted) != len(actions):
            index.warnings.append(f"Demos of {name} have other lengths than their num_samples.")
        _note_cameras(arrays, self.options.named_cameras, index)
        task = (
            (_task_from_file_name(name) if is_libero else "")
            or _attribute(self._store.node(name, f"data/{demo}"), "ep_meta").get("lang")
            or _attribute(data, "problem_info").get("language_instruction", "")
        )
        idle = set(idle_steps(actions) if self.options.drop_idle else ())
        idle |= {len(actions) - 1} if self.options.pairing == "next" else set()
        origin, checksum = f"{name}, {demo}", fingerprint(actions.tobytes())
        episode = Episode(
            task or "", len(actions), origin, (name, demo), checksum, (*sorted(idle),)
        )
        index.episodes.append(episode)

    @parsing("the demo")
    def read_signals(self, episode: Episode) -> Signals:
        name, demo = map(str, episode.address)
        arrays = self._arrays(name, demo)
        state = joined([read_array(arrays[key]) for key in self._keys("state", arrays)])
        velocities = [key for key in arrays if re.fullmatch(r"obs/robot\d+_joint_vel", key)]
        action, rate = self._actions(arrays), self._rate(name, arrays)
        # The simulator opens or closes the gripper by the sign of the command alone. If the user
        # chose other actions or another convention, the convention decides instead.
        is_command = (
            self.index.convention is not None
            and self.options.convention in (None, "libero", "libero_raw", "robomimic")
            and self.options.action is None
            and action.shape[1] == 7
        )
        return Signals(
            np.arange(episode.length),
            [episode.task] * episode.length,
            state,
            action,
            time=np.arange(episode.length) / rate if rate else None,
            gripper=(action[:, 6:] <= 0).astype(float) if is_command else None,
            joint_velocities=joined([read_array(arrays[key]) for key in velocities]),
        )

    @parsing("the demo")
    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        name, demo = map(str, episode.address)
        frames = self._store.node(name, f"data/{demo}/obs/{camera}")
        if len(frames) != episode.length:
            raise DamagedDataError(f"it has {len(frames)} frames for {episode.length} steps.")
        require_image_size(*frames.shape[1:3])
        return [frames[step] for step in steps]

    def column_names(self, signal: Signal) -> list[str]:
        with suppress(DamagedDataError), parsing("the demo"):
            arrays = self._arrays(*map(str, self.episodes[0].address))
            keys = self._keys(signal, arrays)
            return part_names({key: math.prod(arrays[key].shape[1:]) for key in keys})
        return []

    @parsing("the file")
    def _demos(self, name: str, index: Index) -> list[str]:
        file, data = self._store.node(name, ""), self._store.node(name, "data")
        demos = in_number_order(data)
        if (counted := int(data.attrs.get("num_demos", 0))) > len(demos):
            index.missing.append(f"{counted - len(demos)} of the {counted} demos of {name}")
        masks = list(self._store.node(name, "mask")) if "mask" in file else ["train"]
        if self.split == "all" or (self.choose_split([*masks, "all"]) and "mask" not in file):
            return demos
        listed = set(map(_text, read_array(self._store.node(name, f"mask/{self.split}"))))
        if absent := listed.difference(demos):
            index.notes.append(f"The mask of {name} also names {len(absent)} demos that it lacks.")
        return [demo for demo in demos if demo in listed]

    def _rate(self, name: str, arrays: Collection[str]) -> float | None:
        stated = _attribute(self._store.node(name, "data"), "env_args").get("env_kwargs", {})
        return (
            float(stated.get("control_freq") or (_LIBERO_FPS if _is_libero(arrays) else 0)) or None
        )

    def _keys(self, signal: Signal, arrays: Collection[str]) -> list[str]:
        given = require_keys(getattr(self.options, signal) or (), arrays, signal, ["obs/"])
        return given or (_usual_state(arrays) if signal == "state" else ["actions"])

    def _actions(self, arrays: Mapping[str, h5py.Dataset]) -> Array:
        keys = self._keys("action", arrays)
        if absent := set(keys) - arrays.keys():
            raise DamagedDataError(f"it has no {absent.pop()}.")
        actions = np.asarray(joined([read_array(arrays[key]) for key in keys]))
        return np.vstack([actions[1:], actions[-1:]]) if self.options.pairing == "next" else actions

    def _arrays(self, name: str, demo: str) -> dict[str, h5py.Dataset]:
        group = self._store.node(name, f"data/{demo}")
        nodes = {key: self._store.child(name, group, key) for key in group}
        if isinstance(observed := nodes.get("obs"), h5py.Group):
            nodes |= {f"obs/{key}": self._store.child(name, observed, key) for key in observed}
        return {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}


def idle_steps(actions: Array) -> list[int]:
    """Steps that command no motion, and the same gripper as the last step that was kept."""
    idle, gripper = [], None
    for step, action in enumerate(actions):
        if np.linalg.norm(action[:-1]) < _IDLE_NORM and gripper in (None, action[-1]):
            idle.append(step)
        else:
            gripper = action[-1]
    return idle


def _hdf5_names(source: Source) -> list[str]:
    return [name for name in source.walk(depth=3) if name.endswith((".hdf5", ".h5"))]


def _task_from_file_name(name: str) -> str:
    """The instruction in a file's name. LIBERO derives it this way, so models saw this wording."""
    match = re.fullmatch(r"(?:.*SCENE\d+_)?(.+)_demo\.hdf5", posixpath.basename(name))
    return match[1].replace("_", " ") if match else ""


def _is_libero(arrays: Collection[str]) -> bool:
    return _usual_state(arrays) == _LIBERO_STATE or "obs/agentview_rgb" in arrays


def _usual_state(arrays: Collection[str]) -> list[str]:
    """The keys of each arm's position, quaternion and gripper. A right arm comes before a left."""
    arms = [match[1] for match in map(_ARM_POSITION.fullmatch, arrays) if match]
    arms = [arm for arm in in_number_order(arms) if arm + _ARM[1] in arrays]
    arms.sort(key=lambda arm: (int(arm[len("obs/robot") :].split("_")[0]), "left" in arm))
    every = [arm + part for arm in arms for part in _ARM if arm + part in arrays]
    return first_present([_LIBERO_STATE], arrays) or every


def _note_cameras(arrays: Mapping[str, h5py.Dataset], named: Sequence[str], index: Index) -> None:
    for key, array in arrays.items():
        if not key.startswith("obs/") or array.ndim != 4 or (name := key[4:]) in index.cameras:
            continue
        if array.dtype == np.uint8 and array.shape[3] in (1, 3, 4):
            index.cameras += [name] if is_camera_view(name, array.shape[3], named) else []
        elif 3 in array.shape[1::2] and re.search("image|rgb", name) and is_camera_view(name, 3):
            index.warnings.append(UNREAD_CAMERAS.format(name))


def _attribute(node: Any, name: str) -> dict[str, Any]:
    return dict(json.loads(_text(node.attrs.get(name, "{}"))))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
