"""One safetensors shard per slice. Sample 17's embeddings are the tensor `17.inputs_embeds`."""

import os
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import SafetensorError, TensorSpec, serialize_file

from calib.contracts.format import Format, Place, Reader
from calib.contracts.sample import Sample
from calib.files.arrays import StoredArray, index_safetensors, type_name

if TYPE_CHECKING:
    import pyarrow as pa

_Shard = dict[int, dict[str, StoredArray]]


class Safetensors(Format):
    label = "calib_safetensors"
    holds = ("embeddings", "targets", "inputs", "arrays", "observations")

    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> list[Path]:
        tensors = {
            f"{index}.{key}": np.asarray(array, order="C")
            for index, sample in enumerate(samples, start)
            for key, array in sample.items()
        }
        specs = {
            name: TensorSpec(
                dtype=type_name(a), shape=a.shape, data_ptr=a.ctypes.data, data_len=a.nbytes
            )
            for name, a in tensors.items()
        }
        _save(specs, _shard(place, start))
        return [_shard(place, start)]

    def finish(self, place: Place, frames: "pa.Table", metadata: Mapping[str, Any]) -> Any:
        shards = place.folder.glob("*.safetensors")
        return {"starts": sorted(int(path.stem.rpartition("-")[2]) for path in shards)}

    def reader(self, place: Place, storage: Any) -> Reader:
        starts, by_sample = storage["starts"], lru_cache(64)(_by_sample)

        def read(index: int) -> Sample:
            start = starts[bisect_right(starts, index) - 1]
            shard = by_sample(_shard(place, start))
            return {key: stored.map() for key, stored in shard[index].items()}

        return read


def _save(specs: dict[str, TensorSpec], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # The library would leave the file readable by its owner alone.
    try:
        serialize_file(specs, path)
    except SafetensorError as error:  # As an OSError, a full disk is explained as one.
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    path.chmod(mode)


def _shard(place: Place, start: int) -> Path:
    return place.file(f"-{start:08d}.safetensors")


def _by_sample(path: Path) -> _Shard:
    samples: _Shard = defaultdict(dict)
    for name, stored in index_safetensors(path).items():
        index, _, key = name.partition(".")
        samples[int(index)][key] = stored
    return dict(samples)
