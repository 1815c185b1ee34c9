"""Holds the tensors that one block needs again: in memory while they are few, then on disk."""

from collections.abc import Hashable
from pathlib import Path

import torch
from torch import Tensor

IN_MEMORY = 2**27  # bytes


class Shelf:
    def __init__(self, stem: Path) -> None:
        """Its files are called `stem` and a number."""
        self._stem, self._room = stem, IN_MEMORY
        self._held: dict[Hashable, Tensor] = {}
        self._filed: dict[Hashable, tuple[Path, Tensor, torch.device]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._held or key in self._filed

    def put(self, key: Hashable, tensor: Tensor) -> None:
        if tensor.nbytes <= self._room:
            self._held[key], self._room = tensor.clone(), self._room - tensor.nbytes
            return
        path = self._stem.with_suffix(f".{len(self._filed)}")
        path.write_bytes(_bytes_of(tensor.cpu().contiguous()))
        self._filed[key] = path, tensor.to("meta"), tensor.device

    def get(self, key: Hashable) -> Tensor:
        """A copy, which the caller may change."""
        if key in self._held:
            return self._held[key].clone()
        path, like, device = self._filed[key]
        with path.open("rb") as file:
            file.readinto(_bytes_of(tensor := like.new_empty(like.shape, device="cpu")))
        return tensor.to(device)

    def clear(self) -> None:
        for path, *_ in self._filed.values():
            path.unlink()
        self._held, self._filed, self._room = {}, {}, IN_MEMORY


def _bytes_of(tensor: Tensor) -> memoryview:
    return tensor.view(-1).view(torch.uint8).numpy().data
