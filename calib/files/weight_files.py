"""The files that hold a model's tensors, chosen as transformers and LeRobot choose them."""

import re
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from calib.base.errors import CalibError, shortlist
from calib.files.arrays import StoredArray, index_safetensors
from calib.files.model_folders import INDEX, WEIGHTS
from calib.files.settings import read_settings
from calib.files.source import Source
from calib.files.state_dicts import read_state_dict

IN_ORDER = (WEIGHTS, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")
"""The first of these that a folder has is read. The others are left from earlier saves."""
SUFFIXES = (
    *(".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp"),
    *(".gguf", ".onnx", ".msgpack", ".h5", ".index.json"),
)
"""The suffixes of the files in which trainers and converters leave weights."""
_WRAPPERS = re.compile(
    r"^(module\.)+|\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
T = TypeVar("T")


class Entry(NamedTuple):
    """A tensor that is known by name. Its file is fetched only when `array` is called."""

    file: str
    array: Callable[[], StoredArray]


class WeightFiles:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.opened: set[str] = set()
        """The files that were read so far."""
        self._arrays: dict[str, dict[str, StoredArray]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_arrays": {}}  # They hold paths, and another machine has its own.

    @cached_property
    def first(self) -> str | None:
        """The single file or the index that is read, if there is any."""
        return next(filter(self.source.has, IN_ORDER), None)

    @cached_property
    def index(self) -> dict[str, str]:
        """The shard that holds each tensor. It is empty for a single file."""
        if not (self.first and self.first.endswith(".json")):
            return {}
        self.opened.add(self.first)
        listed = read_settings(self.source.path(self.first), INDEX, self.source.label)
        return self.unwrapped(listed["weight_map"])

    @property
    def names(self) -> set[str]:
        """The single file, or the index and its shards."""
        return {self.first, *self.index.values()} if self.first else set()

    def entries(self) -> dict[str, Entry]:
        """All the tensors of the model."""
        if self.first is None:
            others = [name for name in self.source.walk(depth=2) if name.endswith(SUFFIXES)]
            held = f" calib reads no model from {shortlist(others, 3)}." if others else ""
            raise CalibError(
                f"{self.source.label} has no {WEIGHTS} and no {INDEX}.{held} Download the "
                "weights, or save the model with its save_pretrained."
            )
        if not self.first.endswith(".json"):
            return self.entries_of(self.first)
        return {n: Entry(file, partial(self.array, file, n)) for n, file in self.index.items()}

    def entries_of(self, file: str) -> dict[str, Entry]:
        return {name: Entry(file, partial(self.array, file, name)) for name in self.arrays(file)}

    def array(self, file: str, name: str) -> StoredArray:
        if name not in (arrays := self.arrays(file)):
            raise lacking(self.source.label, name)
        return arrays[name]

    def arrays(self, file: str) -> dict[str, StoredArray]:
        if file not in self._arrays:
            read = index_safetensors if file.endswith(".safetensors") else read_state_dict
            arrays = self.unwrapped(read(self.source.path(file)))
            # Upstream reads all that a shard holds, whatever the index says of it.
            if file in self.index.values() and (unlisted := arrays.keys() - self.index.keys()):
                raise CalibError(
                    f"{file} of {self.source.label} holds {shortlist(sorted(unlisted), 3)}, which "
                    f"{self.first} does not list. Use the index and the shards of one save."
                )
            self._arrays[file] = arrays
            self.opened.add(file)
        return self._arrays[file]

    def unwrapped(self, named: Mapping[str, T]) -> dict[str, T]:
        """Remove the marks that compiling and distributed training leave in tensors' names."""
        plain = {_WRAPPERS.sub("", name): value for name, value in named.items()}
        if len(plain) < len(named):
            raise CalibError(
                f"{self.source.label} holds a tensor both with and without a wrapper's mark, such "
                "as _orig_mod. Save the model again, unwrapped."
            )
        return plain


def lacking(label: str, name: str) -> CalibError:
    return CalibError(f"{label} lacks the tensor {name}. Use a complete checkpoint of this model.")
