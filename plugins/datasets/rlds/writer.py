"""Writes episodes as RLDS files, which TFDS itself can read."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg

from calib.files.arrays import Array
from calib.plugins.datasets.rlds.metadata import FEATURES, INFO
from calib.plugins.datasets.rlds.records import frame

Steps = Mapping[str, Array | Sequence[str]]
"""An episode. Each key has float32 rows, uint8 [steps, H, W, 3] pictures, or texts."""
_CLASSES = "tensorflow_datasets.core.features."


def write_rlds(
    folder: Path, name: str, episodes: Sequence[Steps], shards: int = 1, description: str = ""
) -> None:
    """Write a `train` split into a version folder."""
    folder.mkdir(parents=True, exist_ok=True)
    groups = np.array_split(np.arange(len(episodes)), shards)
    for number, group in enumerate(groups):
        with (folder / f"{name}-train.tfrecord-{number:05d}-of-{shards:05d}").open("wb") as file:
            file.writelines(frame(serialize(episodes[index])) for index in group)
    split = {"name": "train", "shardLengths": [str(len(group)) for group in groups]}
    info = {"name": name, "version": "1.0.0", "description": description, "splits": [split]}
    (folder / INFO).write_text(json.dumps({**info, "fileFormat": "tfrecord"}, indent=2))
    (folder / FEATURES).write_text(json.dumps(_features(episodes[0]), indent=2))


def serialize(episode: Steps) -> bytes:
    from tensorflow_datasets.proto import tf_example_pb2

    example = tf_example_pb2.Example()
    for key, values in episode.items():
        feature = example.features.feature[f"steps/{key}"]
        if not isinstance(values, np.ndarray):
            feature.bytes_list.value.extend(text.encode() for text in values)
        elif values.dtype == np.uint8:
            files = (simplejpeg.encode_jpeg(image, 95, colorsubsampling="420") for image in values)
            feature.bytes_list.value.extend(files)
        else:
            feature.float_list.value.extend(values.ravel().tolist())
    return bytes(example.SerializeToString(deterministic=True))


def _features(episode: Steps) -> dict[str, Any]:
    steps = _dictionary()
    for key, values in episode.items():
        *parents, leaf = key.split("/")
        node = steps
        for parent in parents:
            node = node["featuresDict"]["features"].setdefault(parent, _dictionary())
        node["featuresDict"]["features"][leaf] = _leaf(values)
    sequence = _node("dataset_feature.Dataset", "sequence", {"feature": steps, "length": "-1"})
    return _dictionary(steps=sequence)


def _leaf(values: Array | Sequence[str]) -> dict[str, Any]:
    if not isinstance(values, np.ndarray):
        return _node("text_feature.Text", "text", {})
    shape = {"dimensions": [str(size) for size in values.shape[1:]]}
    if values.dtype == np.uint8:
        image = {"shape": shape, "dtype": "uint8", "encodingFormat": "jpeg"}
        return _node("image_feature.Image", "image", image)
    tensor = {"shape": shape, "dtype": "float32", "encoding": "none"}
    return _node("tensor_feature.Tensor", "tensor", tensor)


def _dictionary(**features: Any) -> dict[str, Any]:
    return _node("features_dict.FeaturesDict", "featuresDict", {"features": features})


def _node(class_name: str, kind: str, content: dict[str, Any]) -> dict[str, Any]:
    return {"pythonClassName": _CLASSES + class_name, kind: content}
