"""One safetensors shard per slice. Sample 17's embeddings are the tensor `17.inputs_embeds`."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import save

from calib.contracts.format import Format, Place, Reader
from calib.contracts.sample import Sample
from calib.files.arrays import StoredArray, index_safetensors
from calib.files.cache import Recent

if TYPE_CHECKING:
    import pyarrow as pa

_Shard = dict[int, dict[str, StoredArray]]


class Safetensors(Format):
    label = "calib_safetensors"
    holds = ("embeddings", "targets", "inputs", "arrays")

    def append(self, place: Place, start: int, samples: Sequence[Sample]) -> list[Path]:
        tensors = {
            f"{index}.{key}": np.asarray(array, order="C")
            for index, sample in enumerate(samples, start)
            for key, array in sample.items()
        }
        _shard(place, start).write_bytes(save(tensors))
        return [_shard(place, start)]

    def finish(self, place: Place, frames: "pa.Table", metadata: Mapping[str, Any]) -> Any:
        shards = place.folder.glob("*.safetensors")
        return {"starts": sorted(int(path.stem.rpartition("-")[2]) for path in shards)}

    def reader(self, place: Place, storage: Any) -> Reader:
        starts, recent = storage["starts"], Recent[_Shard](64)

        def read(index: int) -> Sample:
            start = starts[bisect_right(starts, index) - 1]
            shard = recent.get(start, lambda: _by_sample(_shard(place, start)))
            return {key: stored.map() for key, stored in shard[index].items()}

        return read


def _shard(place: Place, start: int) -> Path:
    return place.file(f"-{start:08d}.safetensors")


def _by_sample(path: Path) -> _Shard:
    samples: _Shard = defaultdict(dict)
    for name, stored in index_safetensors(path).items():
        index, _, key = name.partition(".")
        samples[int(index)][key] = stored
    return dict(samples)
