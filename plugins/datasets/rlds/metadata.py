"""Finds a dataset's version folder, and reads its shards and features from the files there."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Literal, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.base.notices import warn
from calib.files.documents import read_json
from calib.files.source import Source
from calib.plugins.datasets.columns import first_present
from calib.plugins.datasets.images import is_camera_view

INFO = "dataset_info.json"
FEATURES = "features.json"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_SHARD_NUMBER = re.compile(r"\d{5,}")
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
M = TypeVar("M", bound=Message)
# Where Open-X datasets keep their instruction, state and action. The first match wins.
_INSTRUCTIONS = (
    "language_instruction",
    "observation/natural_language_instruction",
    "natural_language_instruction",
    "observation/language_instruction",
    "observation/instruction",
    "instruction",
)
_STATES = (
    "state",
    "base_pose_tool_reached gripper_closed",
    "clip_function_input/base_pose_tool_reached gripper_closed",
    "cartesian_position gripper_position",
    "robot_obs",
    "robot_state",
    "proprio",
    "end_effector_cartesian_pos",
    "present/xyz present/axis_angle present/sensed_close",
    "eef_pose state_gripper_pose",
    "joint_states gripper_states",
    "joint_states",
    "effector_translation",
)
_ACTIONS = (
    "action_dict/cartesian_velocity action_dict/gripper_position",
    "action",
    "actions",
    "action/rel_actions_world",
    "action/future/xyz_residual action/future/axis_angle_residual action/future/target_close",
)
_ACTION_PARTS = ("world_vector", "rotation_delta", "gripper_closedness_action", "open_gripper")


def version_folders(source: Source) -> dict[str, str]:
    """Map each dataset's folder to that of its highest version, both relative to the source."""
    names = set(source.walk(depth=4))
    folders = [posixpath.dirname(name) for name in names if posixpath.basename(name) == INFO]
    folders = [folder for folder in folders if posixpath.join(folder, FEATURES) in names]
    found = {}
    for folder in sorted(folders, key=lambda f: [int(n) for n in re.findall(r"\d+", f)]):
        parent, leaf = posixpath.split(folder)
        if _VERSION.fullmatch(leaf):
            found[parent] = folder
    for folder in folders:
        # TFDS reads only folders that are named as versions. A backup or an unfinished build has
        # the version as part of its name, and is used only if there is nothing else.
        parent, leaf = posixpath.split(folder)
        is_leftover = parent in found.values() or (parent in found and _VERSION.search(leaf))
        if not is_leftover:
            found.setdefault(folder, folder)
    return dict(sorted(found.items()))


def find_dataset(source: Source, names: Sequence[str]) -> tuple[str, str]:
    """The version folder and the folder name of the dataset that goes by one of `names`."""
    found = version_folders(source)
    if not found:
        raise CalibError(
            f"{source.label} holds no RLDS dataset: there is no {INFO} with a {FEATURES}. "
            "Point dataset.path at the root, the dataset's folder or its version folder."
        )
    here = [part for part in Path(source.label).parts if not _VERSION.fullmatch(part)][-1]
    labels = {folder: folder or here for folder in found}
    chosen = _matching(source, found, labels, names) if names else list(found)
    if not chosen and list(found) == [""] and not _is_sibling(source, found[""], here, names[0]):
        if len(names) > 1:
            warn(f"{source.label} is read as {names[0]}, although nothing in it has that name.")
        chosen = [""]
    if len(chosen) != 1:
        problem = "several datasets" if chosen else f"no dataset {names[0]}, only"
        raise CalibError(
            f"{source.label} holds {problem}: "
            f"{shortlist((labels[f] for f in chosen or found), 20)}. "
            "Give the path of one of them, or choose the matching preset or dataset.name."
        )
    return found[chosen[0]], labels[chosen[0]].split("/")[0]


def _matching(
    source: Source, found: dict[str, str], labels: dict[str, str], names: Sequence[str]
) -> list[str]:
    """The datasets with one of the names. Folder names come first, as stored ones often differ."""
    for name in (name.lower() for name in names):
        for folder, label in labels.items():
            if label.lower() == name:
                return [folder]
        if chosen := [
            f for f in found if any(fnmatch(p, name) for p in labels[f].lower().split("/"))
        ]:
            return chosen
    stored = {folder: stored_name(source, version) for folder, version in found.items()}
    return [f for f in found if any(fnmatch(stored[f], name.lower()) for name in names)]


def stored_name(source: Source, folder: str) -> str:
    return str(read_json(source.path(posixpath.join(folder, INFO))).get("name", "")).lower()


def _is_sibling(source: Source, folder: str, label: str, wanted: str) -> bool:
    """Whether a folder is another of the same family, as libero_goal is to libero_10."""
    family = wanted.lower().split("_")[0]
    return any(name.split("_")[0] == family for name in (label, stored_name(source, folder)))


@dataclass(frozen=True)
class Shard:
    name: str
    episodes: int


def unlisted_shards(
    source: Source, folder: str, splits: Mapping[str, Sequence[Shard]]
) -> list[str]:
    """Files that differ from a listed shard only in their numbers."""
    listed = {shard.name for shards in splits.values() for shard in shards}
    kinds = {_SHARD_NUMBER.sub("", name) for name in listed}
    others = (name for name in source.walk(folder, depth=1) if name not in listed)
    return [name for name in others if _SHARD_NUMBER.sub("", name) in kinds]


def read_splits(source: Source, folder: str) -> tuple[str, dict[str, list[Shard]]]:
    """The container format, and each split's shards."""
    from tensorflow_datasets.core.proto import dataset_info_pb2

    path = source.path(posixpath.join(folder, INFO))
    info = read_message(path, dataset_info_pb2.DatasetInfo())
    container = info.file_format.strip().lower() or "tfrecord"
    splits: dict[str, list[Shard]] = {}
    for split in info.splits:
        count = len(split.shard_lengths)
        limits.require_within(count, limits.SHARDS, f"The shard count in {path}")
        shards = splits[split.name] = []
        for number, episodes in enumerate(split.shard_lengths):
            name = split.filepath_template or _USUAL_TEMPLATE
            for placeholder, text in {
                "{DATASET}": info.name,
                "{SPLIT}": split.name,
                "{FILEFORMAT}": container,
                "{SHARD_X_OF_Y}": f"{number:05d}-of-{count:05d}",
                "{SHARD_INDEX}": f"{number:05d}",
                "{NUM_SHARDS}": f"{count:05d}",
            }.items():
                name = name.replace(placeholder, text)
            shards.append(Shard(posixpath.join(folder, name), episodes))
    if not splits:
        raise DamagedDataError(f"{path} lists no splits. Restore it.")
    return container, splits


@dataclass(frozen=True)
class StepFeature:
    kind: Literal["tensor", "text", "image"]
    dtype: str = "string"
    shape: tuple[int, ...] = ()
    """The shape of one step's value, with -1 for a size that varies."""
    encoding: str = "none"
    is_ragged: bool = False
    """Whether each step holds a sequence of these."""

    @property
    def width(self) -> int:
        return abs(math.prod(self.shape))

    @property
    def is_picture(self) -> bool:
        channels = (1, 3, 4) if self.kind == "image" else (3,)
        is_colour = self.dtype == "uint8" and len(self.shape) == 3 and self.shape[2] in channels
        return is_colour and not self.is_ragged


def read_message(path: Path, message: M) -> M:
    """Fill one of TFDS's own protobuf messages from its JSON form."""
    try:
        return json_format.ParseDict(read_json(path), message, True, None, 3 * limits.NESTING)
    except (json_format.ParseError, TypeError, ValueError, OverflowError) as error:
        reason = str(error).splitlines()[0][-200:]
        raise DamagedDataError(f"{path} is not as TFDS writes it: {reason}") from None


def read_step_features(path: Path) -> dict[str, StepFeature]:
    from tensorflow_datasets.core.proto import feature_pb2

    steps = read_message(path, feature_pb2.Feature()).features_dict.features.get("steps")
    if steps is None or not (found := dict(_leaves(steps.sequence.feature, "", False))):
        raise CalibError(f"{path} lists no `steps`, so this is not an RLDS dataset.")
    return found


def _leaves(node: Any, key: str, is_ragged: bool) -> Iterator[tuple[str, StepFeature]]:
    """Flatten the tree of features, and skip the kinds that no robot policy reads."""
    kind = node.WhichOneof("content")
    if kind == "features_dict":
        for name, child in sorted(node.features_dict.features.items()):
            yield from _leaves(child, f"{key}/{name}" if key else name, is_ragged)
    elif kind == "sequence" and not is_ragged:
        yield from _leaves(node.sequence.feature, key, True)
    elif kind == "text" or (kind == "tensor" and node.tensor.dtype == "string"):
        yield key, StepFeature("text", is_ragged=is_ragged)
    elif kind == "class_label":
        yield key, StepFeature("tensor", "int64", is_ragged=is_ragged)
    elif kind in ("tensor", "image"):
        spec = getattr(node, kind)
        encoding = getattr(spec, "encoding", "").lower() or "none"
        yield key, StepFeature(kind, spec.dtype, tuple(spec.shape.dimensions), encoding, is_ragged)


def usual_instruction(features: Mapping[str, StepFeature]) -> list[str]:
    texts = [key for key, f in features.items() if f.kind == "text" and not f.is_ragged]
    others = [key for key in texts if "instruction" in key or "task" in key]
    return first_present(([key] for key in (*_INSTRUCTIONS, *others)), features)


def usual_state(features: Mapping[str, StepFeature]) -> list[str]:
    groups = ([f"observation/{key}" for key in keys.split()] for keys in _STATES)
    return first_present(groups, _numeric(features))


def usual_action(features: Mapping[str, StepFeature]) -> list[str]:
    known = _numeric(features)
    return (
        first_present(map(str.split, _ACTIONS), known)
        or [key for part in _ACTION_PARTS if (key := f"action/{part}") in known]
        or [key for key in known if key.startswith("action/") and "terminate" not in key]
    )


def camera_keys(features: Mapping[str, StepFeature], named: Sequence[str]) -> list[str]:
    channels = {key: f.shape[2] for key, f in features.items() if f.is_picture}
    return [key for key in channels if is_camera_view(key, channels[key], named)]


def unread_cameras(features: Mapping[str, StepFeature]) -> list[str]:
    """The keys that look like colour pictures, but have a type or axis order that is not read."""
    shaped = {key for key, f in features.items() if len(f.shape) == 3 and 3 in f.shape[::2]}
    named = (key for key in features if key in shaped and ("image" in key or "rgb" in key))
    return [key for key in named if not features[key].is_picture and is_camera_view(key, 3)]


def _numeric(features: Mapping[str, StepFeature]) -> list[str]:
    return [key for key, f in features.items() if f.kind == "tensor" and not f.is_ragged]
