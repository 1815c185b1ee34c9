"""Writes a GGUF file with one tensor in memory at a time."""

import math
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from gguf import GGMLQuantizationType, GGUFWriter

from calib.base.terminal import progress
from calib.files.arrays import Array
from calib.nn.blocks import block_type


@dataclass(frozen=True)
class GgufTensor:
    type: str
    shape: tuple[int, ...]
    read: Callable[[], Array]
    """Gives the tensor's bytes. If they are fewer than the shape needs, zeros follow them."""

    @classmethod
    def of(cls, values: Array) -> Self:
        return cls("F32", values.shape, values.astype(np.float32).copy)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape[:-1]) * block_type(self.type).row_bytes(self.shape[-1])


def write_gguf(path: Path, header: GGUFWriter, tensors: Mapping[str, GgufTensor]) -> None:
    """`header` is a writer without a path, which has been given the file's keys."""
    for name, tensor in tensors.items():
        kind = GGMLQuantizationType[tensor.type]
        # Any dtype but uint8 tells the library that the shape counts weights, not bytes.
        header.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, kind)
    with closing(header), progress("Writing GGUF", len(tensors), "tensor") as bar:
        header.write_header_to_file(path)
        header.write_kv_data_to_file()
        header.write_ti_data_to_file()
        for tensor in tensors.values():
            data = tensor.read().reshape(-1).view(np.uint8)
            spare = tensor.nbytes - data.size
            header.write_tensor_data(np.pad(data, (0, spare)) if spare else data)
            bar.update()
