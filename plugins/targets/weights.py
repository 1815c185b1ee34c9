"""Every tensor of a policy: the compact policy's where it holds one, else the original's."""

import torch

from calib.files.arrays import StoredArray
from calib.files.compact import PackedArray
from calib.nn.blocks import KEPT, block_type
from calib.nn.tensors import to_torch
from calib.policy.model import PolicyModel
from calib.policy.tensor_files import decoded_rows
from calib.quantize.gguf_writer import GgufTensor


class Weights:
    def __init__(self, compact: PolicyModel, original: PolicyModel) -> None:
        assert compact.checkpoint.compact is not None
        self.manifest = compact.checkpoint.compact
        self._compact, self._original = compact.checkpoint, original.tensors

    def stored(self, name: str) -> StoredArray:
        """An output matrix that is tied to the token table gives the table."""
        name = self._original.stored_name(name)
        is_held = name in self.manifest.tensors
        return self._compact.tensor(name) if is_held else self._original.stored(name)

    def values(self, name: str, dtype: torch.dtype) -> torch.Tensor:
        stored = self.stored(name)
        if not isinstance(stored, PackedArray):
            return to_torch(stored.read()).to(dtype)
        values, start = torch.empty(stored.shape, dtype=dtype), 0
        for rows in decoded_rows(stored):
            values[start : start + len(rows)] = rows
            start += len(rows)
        return values

    def for_gguf(self, name: str, type: str) -> GgufTensor:
        """The tensor's own blocks if they are of this type, or else its values in a float type."""
        stored = self.stored(name)
        if isinstance(stored, PackedArray) and stored.kind == type:
            rows, width = stored.shape
            return GgufTensor(type, (rows, block_type(type).padded(width)), stored.blocks)
        return GgufTensor(
            type, stored.shape, lambda: self.values(name, KEPT[type]).view(torch.uint8).numpy()
        )
