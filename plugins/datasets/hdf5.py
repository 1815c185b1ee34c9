"""Raw LIBERO and robomimic files, in which `/data/demo_<n>` is an episode."""

import json
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import h5py
import numpy as np

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.contracts.dataset import Dataset, DatasetOptions
from calib.contracts.episodes import Episode, Index, Signals
from calib.files.arrays import Array
from calib.files.cache import Recent
from calib.files.fingerprints import fingerprint
from calib.files.source import Source
from calib.plugins.datasets.columns import first_present, in_number_order, joined, require_keys
from calib.plugins.datasets.images import as_rgb, require_image_size

_STATES = {
    "libero_raw": ["obs/ee_states", "obs/gripper_states"],
    "robomimic": ["obs/robot0_eef_pos", "obs/robot0_eef_quat", "obs/robot0_gripper_qpos"],
}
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


class Hdf5(Dataset):
    """An episode's address is its file and its demo. A split is one of robomimic's masks."""

    options: Hdf5Options

    def __init__(self, options: Hdf5Options) -> None:
        super().__init__(options)
        self._names = _hdf5_names(self.source)
        if not self._names:
            raise CalibError(f"{self.source.label} holds no .hdf5 file. Correct dataset.path.")
        self.name, self.split = self.name.removesuffix(".hdf5"), options.split or "all"
        self._open: Recent[h5py.File] = Recent(4)

    @staticmethod
    def recognises(source: Source) -> bool:
        return bool(_hdf5_names(source))

    def files(self) -> list[Path]:
        return [self.source.path(name) for name in self._names]

    def scan(self) -> Index:
        index = Index()
        for name in self._names:
            with self.tolerating(index.damaged), self.reading(f"{name}, all its episodes"):
                for demo in self._demos(name):
                    with self.tolerating(index.damaged), self.reading(f"{name}, {demo}"):
                        self._scan_demo(name, demo, index)
        if index.convention == "libero_raw" or self.options.pairing == "next":
            index.notes.append(_PAIRINGS[self.options.pairing])
        if self.options.drop_idle:
            idle = sum(len(episode.idle) for episode in index.episodes)
            index.notes.append(f"{idle} idle steps are left out.")
        return index

    def _scan_demo(self, name: str, demo: str, index: Index) -> None:
        data, actions = self._node(name, "data"), self._actions(name, demo)
        arrays = self._arrays(name, demo)
        flavour = next((f for f, keys in _STATES.items() if set(keys) <= arrays.keys()), None)
        is_libero = flavour == "libero_raw" or "obs/agentview_rgb" in arrays
        # LIBERO rendered with another setting is not upside down in the usual way.
        usual = _text(data.attrs.get("macros_image_convention", "opengl")) == "opengl"
        known = actions.shape[1] == 7 and (usual or not is_libero)
        convention = ("libero_raw" if is_libero else flavour) if known else None
        if not index.episodes:
            index.cameras = [k[4:] for k, v in arrays.items() if k[:4] == "obs/" and _is_camera(v)]
            rate = _attribute(data, "env_args").get("env_kwargs", {}).get("control_freq")
            index.fps = rate or (_LIBERO_FPS if is_libero else None)
            index.convention = convention
        elif convention != index.convention:
            raise CalibError(
                f"{name} follows another convention ({convention}) than the files before it "
                f"({index.convention}). Keep each kind in its own folder, and use dataset=mixture."
            )
        task = (
            (_task_from_file_name(name) if is_libero else "")
            or _attribute(self._node(name, f"data/{demo}"), "ep_meta").get("lang")
            or _attribute(data, "problem_info").get("language_instruction", "")
        )
        idle = set(idle_steps(actions) if self.options.drop_idle else ())
        idle |= {len(actions) - 1} if self.options.pairing == "next" else set()
        origin, checksum = f"{name}, {demo}", fingerprint(actions.tobytes())
        episode = Episode(str(task), len(actions), origin, (name, demo), checksum, (*sorted(idle),))
        index.episodes.append(episode)

    def read_signals(self, episode: Episode) -> Signals:
        name, demo = map(str, episode.address)
        arrays = self._arrays(name, demo)
        keys = require_keys(self.options.state or (), arrays, "state", ["obs/"])
        state = joined(
            [_read(arrays[key]) for key in keys or first_present(_STATES.values(), arrays)]
        )
        action, velocities = self._actions(name, demo), arrays.get("obs/robot0_joint_vel")
        is_known = self.index.convention is not None and self.options.action is None
        return Signals(
            np.arange(episode.length),
            [episode.task] * episode.length,
            state,
            action,
            gripper=(action[:, 6:] <= 0).astype(float) if is_known else None,
            joint_velocities=None if velocities is None else _read(velocities),
        )

    def read_images(self, episode: Episode, steps: Sequence[int], camera: str) -> list[Array]:
        name, demo = episode.address
        frames = self._node(str(name), f"data/{demo}/obs/{camera}")
        require_image_size(*frames.shape[1:3])
        return [as_rgb(frames[step]) for step in steps]

    def every_split(self) -> list["Hdf5"]:
        return [self.with_split("all")]

    def _demos(self, name: str) -> list[str]:
        file = self._node(name, "")
        if "data" not in file:
            raise DamagedDataError("it has no /data group, so it is neither LIBERO nor robomimic.")
        demos = in_number_order(self._node(name, "data"))
        masks = list(self._node(name, "mask")) if "mask" in file else ["train"]
        if self.split == "all" or (self.choose_split([*masks, "all"]) and "mask" not in file):
            return demos
        listed = set(map(_text, _read(self._node(name, f"mask/{self.split}"))))
        return [demo for demo in demos if demo in listed]

    def _actions(self, name: str, demo: str) -> Array:
        arrays = self._arrays(name, demo)
        keys = require_keys(self.options.action or (), arrays, "action", ["obs/"]) or ["actions"]
        actions = np.asarray(joined([_read(arrays[key]) for key in keys]))
        return np.vstack([actions[1:], actions[-1:]]) if self.options.pairing == "next" else actions

    def _arrays(self, name: str, demo: str) -> dict[str, h5py.Dataset]:
        group = self._node(name, f"data/{demo}")
        observed = self._node(name, f"data/{demo}/obs") if "obs" in group else ()
        keys = [*group, *(f"obs/{key}" for key in observed)]
        nodes = {key: self._node(name, f"data/{demo}/{key}") for key in keys}
        return {key: node for key, node in nodes.items() if isinstance(node, h5py.Dataset)}

    def _node(self, name: str, path: str) -> Any:
        """HDF5 can link to other files in three ways, and none of them is followed."""
        node = self._open.get(name, lambda: h5py.File(self.source.path(name), "r", locking=False))
        for key in filter(None, path.split("/")):
            is_link = not isinstance(node.get(key, getlink=True), h5py.HardLink | None)
            node = node if is_link else node[key]
            if is_link or getattr(node, "external", None) or getattr(node, "is_virtual", False):
                raise CalibError(
                    f"/{path} in {name} is a link, which could lead outside the dataset's folder. "
                    "Store the data itself, for example with h5repack."
                )
        return node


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
    """LIBERO's benchmark does this too, so it is the wording that the models saw."""
    match = re.fullmatch(r"(?:.*SCENE\d+_)?(.+)_demo\.hdf5", posixpath.basename(name))
    return match[1].replace("_", " ") if match else ""


def _is_camera(array: h5py.Dataset) -> bool:
    is_picture = array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] in (1, 3, 4)
    return bool(is_picture and not re.search("depth|seg", posixpath.basename(array.name)))


def _read(array: h5py.Dataset) -> Array:
    limits.require_within(array.nbytes, limits.DECOMPRESSED_BYTES, f"The size of {array.name}")
    return np.asarray(array[()])


def _attribute(node: Any, name: str) -> dict[str, Any]:
    return dict(json.loads(_text(node.attrs.get(name, "{}"))))


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
