"""`features.json`, flattened to the keys that a record has under `steps/`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar

from google.protobuf import json_format
from google.protobuf.message import Message

from calib.base import limits
from calib.base.errors import CalibError, DamagedDataError
from calib.files.documents import read_json

M = TypeVar("M", bound=Message)


@dataclass(frozen=True)
class Feature:
    kind: Literal["tensor", "text", "image"]
    dtype: str = "string"
    shape: tuple[int, ...] = ()
    """Of one step; -1 is a size that varies."""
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


def read_step_features(path: Path) -> dict[str, Feature]:
    from tensorflow_datasets.core.proto import feature_pb2

    steps = read_message(path, feature_pb2.Feature()).features_dict.features.get("steps")
    if steps is None or not (found := dict(_leaves(steps.sequence.feature, "", False))):
        raise CalibError(f"{path} lists no `steps`, so this is not an RLDS dataset.")
    return found


def _leaves(node: Any, key: str, is_ragged: bool) -> Iterator[tuple[str, Feature]]:
    """Kinds of node that hold nothing a robot policy reads are passed over."""
    kind = node.WhichOneof("content")
    if kind == "features_dict":
        for name, child in sorted(node.features_dict.features.items()):
            yield from _leaves(child, f"{key}/{name}" if key else name, is_ragged)
    elif kind == "sequence" and not is_ragged:
        yield from _leaves(node.sequence.feature, key, True)
    elif kind == "text" or (kind == "tensor" and node.tensor.dtype == "string"):
        yield key, Feature("text", is_ragged=is_ragged)
    elif kind == "class_label":
        yield key, Feature("tensor", "int64", is_ragged=is_ragged)
    elif kind in ("tensor", "image"):
        spec = getattr(node, kind)
        encoding = getattr(spec, "encoding", "").lower() or "none"
        yield key, Feature(kind, spec.dtype, tuple(spec.shape.dimensions), encoding, is_ragged)
