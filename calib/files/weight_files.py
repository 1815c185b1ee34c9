"""The files that hold a model's tensors, and the refusal of those that another tool quantized."""

import re
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar
from zipfile import is_zipfile

import numpy as np

from calib.base.errors import CalibError, DamagedDataError, shortlist
from calib.files.arrays import BFLOAT16, ComputedArray, ForeignArray, StoredArray, index_safetensors
from calib.files.compact import PackedArray
from calib.files.model_folders import INDEX, WEIGHTS
from calib.files.settings import read_settings
from calib.files.source import Source

if TYPE_CHECKING:
    from torch import Tensor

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
_MARKS = {
    "bitsandbytes": r"SCB|weight_format|absmax|quant_map|quant_state",
    "GPTQ or AWQ": r"qweight|qzeros|g_idx",
    "torchao": r"_weight_(qdata|scale)",
    "HQQ": r"W_q",
    "quanto": r"weight\._(data|scale)",
    "torch": r"_packed_params",
    "compressed-tensors or an fp8 quantizer": r"weight_(packed|scale|scale_inv)|scale_weight",
}
"""The parts of names that each tool gives to its codes and scales."""


class Entry(NamedTuple):
    """A tensor that is known by name. Its file is fetched only when `array` is called."""

    file: str
    array: Callable[[], StoredArray]


class WeightFiles:
    """Chooses among the files of a folder as transformers and LeRobot do."""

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


def read_state_dict(path: Path) -> dict[str, StoredArray]:
    """A state dict as torch saves it. Only tensors are unpickled."""
    import torch

    is_archive = is_zipfile(path)  # Otherwise it is cut off, or in the format before torch 1.6.
    try:
        state = torch.load(path, map_location="cpu", weights_only=True, mmap=is_archive)
        return {name: _stored(path, tensor.detach()) for name, tensor in state.items()}
    except Exception:  # Whatever the cause, torch's advice is to allow arbitrary code.
        raise DamagedDataError(
            f"{path} holds more than tensors by their names, such as a trainer's state or a "
            "quantizer's objects. Save the state_dict() of the float module alone."
            if is_archive
            else f"{path} is damaged, or holds more than tensors. Restore it."
        ) from None


def _stored(path: Path, tensor: "Tensor") -> StoredArray:
    import torch

    if tensor.is_quantized or (tensor.is_floating_point() and tensor.itemsize == 1):
        kind = str(tensor.dtype).removeprefix("torch.")
        return ForeignArray(path, 0, np.dtype(np.uint8), tuple(tensor.shape), kind, tensor.numel())
    is_bfloat16 = tensor.dtype == torch.bfloat16
    array = tensor.view(torch.int16).numpy().view(BFLOAT16) if is_bfloat16 else tensor.numpy()
    return ComputedArray(path, 0, array.dtype, array.shape, array.view)


def already_quantized(label: str, evidence: str) -> CalibError:
    return CalibError(
        f"{label} is quantized already: {evidence}. calib reads only float weights. Use the "
        "checkpoint that it was made from, or dequantize it with the tool that made it."
    )


def require_no_quantizer(label: str, config: Mapping[str, Any]) -> None:
    for settings in (config, config.get("text_config") or {}):
        if key := next(filter(settings.get, ("quantization_config", "compression_config")), None):
            raise already_quantized(label, f"its config.json has a {key}")


def require_no_scales(label: str, names: Iterable[str]) -> None:
    listed = "\n".join(names)
    for tool, marks in _MARKS.items():
        if found := re.search(rf"^.*\.({marks})(\..*)?$", listed, re.MULTILINE):
            raise already_quantized(label, f"it holds {found[0]}, as saved by {tool}")


def require_float(label: str, name: str, stored: StoredArray) -> None:
    """A compact policy's packed matrices pass, since calib knows their scales."""
    is_float = stored.dtype.kind == "f" or stored.dtype == BFLOAT16
    if not is_float and not isinstance(stored, PackedArray):
        kind = stored.kind if isinstance(stored, ForeignArray) else stored.dtype.name
        raise already_quantized(label, f"{name} is of type {kind}")
