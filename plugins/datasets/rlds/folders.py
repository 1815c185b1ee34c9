"""Finds a dataset's version folder from its root, its own folder or the version folder itself."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.base.notices import warn
from calib.files.documents import read_json
from calib.files.source import Source
from calib.plugins.datasets.rlds.features import read_message

INFO = "dataset_info.json"
FEATURES = "features.json"
_VERSION = re.compile(r"\d+\.\d+\.\d+")
_SHARD_NUMBER = re.compile(r"\d{5,}")
_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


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
