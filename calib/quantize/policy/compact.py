"""Writes a compact policy, a file at a time, so that a killed run keeps what it finished."""

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from calib.contracts.tensor_index import TensorIndex
from calib.files import compact
from calib.files.arrays import StoredArray, index_safetensors
from calib.files.drafts import Draft
from calib.files.sealed import FileRecord
from calib.nn.tensors import to_torch
from calib.policy.model import PolicyModel
from calib.quantize.policy.recipe import Matrices

_FILE_BYTES = 2**28


class CompactWriter:
    def __init__(
        self,
        folder: Path,
        original: TensorIndex,
        types: Mapping[str, str],
        draft: Draft | None = None,
    ) -> None:
        """If `folder` lies in a `draft`, each file is committed, and those it has are taken up."""
        self.folder, self._original, self.types, self._draft = folder, original, types, draft
        self._files = [draft.folder / name for name in draft.sizes] if draft else []
        self._arrays = {k: v for file in self._files for k, v in index_safetensors(file).items()}
        folder.mkdir(parents=True, exist_ok=True)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def stored(self, name: str) -> StoredArray:
        """A tensor as it is now: packed if that was done, else the original's."""
        name = self._original.stored_name(name)
        if name not in self._arrays:
            return self._original.stored(name)
        return compact.as_listed(self._arrays.__getitem__, name, self.record(name))

    def add(self, tensors: Mapping[str, Tensor]) -> None:
        """Write one more file. A tensor that has a type is given as its packed blocks."""
        file = self.folder / f"weights-{len(self._files):03}.safetensors"
        save_file({name: value.cpu().contiguous() for name, value in tensors.items()}, file)
        file.chmod(self.folder.stat().st_mode & 0o666)  # The library makes it private.
        self._files.append(file)
        self._arrays |= index_safetensors(file)
        if self._draft:
            self._draft.commit(len(self._files), [file])

    def finish(
        self,
        files: Mapping[str, Path],
        read: Iterable[str],
        options: Mapping[str, Any],
        provenance: Mapping[str, Any],
    ) -> None:
        """Add the small `files`, the rest of the tensors that are `read`, and the manifest."""
        original = self._original
        for names in self._in_files(sorted(set(read) - self._arrays.keys())):
            self.add({name: to_torch(original.stored(name).read()) for name in names})
        for name, source in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, self.folder / name)
        listed = sorted([*files, *(file.name for file in self._files)])
        checkpoint = original.checkpoint
        held = sorted(name for name in self._arrays if not name.endswith(compact.INPUT_FORM))
        manifest = compact.Manifest(
            model=dict(options),
            provenance=dict(provenance),
            attached=checkpoint.attached,
            tensors={name: self.record(name) for name in held},
            unread={n: checkpoint.tensor(n).shape for n in _unread(original, self._arrays)},
            files={name: FileRecord.of(self.folder / name) for name in listed},
        )
        compact.write_manifest(self.folder / compact.MANIFEST, manifest)

    def record(self, name: str) -> compact.TensorRecord:
        file, shape = self._arrays[name].path.name, self._original.shape(name)
        return compact.TensorRecord(file=file, shape=shape, type=self.types.get(name))

    def _in_files(self, names: Iterable[str]) -> Iterator[list[str]]:
        group: list[str] = []
        for name in names:
            group.append(name)
            if sum(self._original.stored(n).nbytes for n in group) >= _FILE_BYTES:
                yield group
                group = []
        if group:
            yield group


def unread_bytes(original: TensorIndex, read: Iterable[str]) -> int:
    """The size of the original's tensors that a compact policy drops and does not round."""
    return sum(original.checkpoint.tensor(name).nbytes for name in _unread(original, read))


def _unread(original: TensorIndex, read: Iterable[str]) -> list[str]:
    checkpoint = original.checkpoint
    every = set(checkpoint.weight_map).union(*map(checkpoint.names_under, checkpoint.attached))
    return sorted(every.difference(read))


def small_files(model: PolicyModel) -> dict[str, Path]:
    """The files besides weights that the model has read, by their names in a compact policy."""
    files = model.checkpoint.small_files()
    base = model.base.small_files() if model.base else {}
    return files | {compact.BASE + name: path for name, path in base.items()}


def bytes_besides_weights(
    matrices: Matrices, files: Mapping[str, Path], also: Iterable[str]
) -> int:
    """A bound on the small files, the headers and the manifest's lists, whatever the types will be.

    `also` are tensors that the network does not read, and that are kept all the same.
    """
    tensors, extra = matrices.tensors, set(also) - matrices.read
    held, blocks = matrices.read | extra, set(matrices.blocks.values())
    return (
        sum(path.stat().st_size for path in files.values())
        + sum(tensors.stored(name).nbytes for name in extra)
        + sum(2 * len(name) + 190 for name in held)
        + sum(
            len(name) + 50
            for name in (*matrices.names, *tensors.checkpoint.weight_map.keys() - held)
        )
        + 150 * (len(files) + len(blocks) + matrices.size({}) // _FILE_BYTES)
    )
