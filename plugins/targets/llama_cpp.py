"""The language model alone, as a GGUF file for llama.cpp."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import torch

from calib.base.errors import CalibError
from calib.files.compact import PackedArray
from calib.nn.blocks import BlockType, block_type
from calib.nn.tensors import to_torch
from calib.plugins.targets.weights import Weights
from calib.policy.model import PolicyModel
from calib.quantize.language.export import export_gguf, require_exportable
from calib.quantize.language.names import HEAD, gguf_names
from calib.quantize.target import Target

_FILE = "language.gguf"


class LlamaCpp(Target):
    def check(self, model: PolicyModel) -> None:
        language = model.language_model()
        try:
            require_exportable(language)
        except CalibError:
            raise CalibError(
                f"target=llama_cpp writes only plain Llama models, and the language model of "
                f"{model.checkpoint.label} is a {language.family}. Choose another target."
            ) from None

    def can_run(
        self, model: PolicyModel, name: str, shape: tuple[int, ...], kind: BlockType
    ) -> bool:
        tensors = model.tensors
        is_in_file = name.startswith(f"{tensors.language}.") or name == tensors.lm_head
        return not is_in_file or shape[1] % kind.block_size == 0

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        language, tensors = original.language_model(), original.tensors
        names = {
            name: tensors.lm_head if name == HEAD else f"{tensors.language}.{name}"
            for name in gguf_names(language.config.num_hidden_layers)
        }
        export_gguf(language, folder / _FILE, _Rounded(Weights(compact, original), names))
        return [
            f"llama-completion -m {{folder}}/{_FILE} -p Hello",
            "It is the language model alone, with no vision tower and no action head.",
        ]


class _Rounded(Mapping[str, tuple[str, torch.Tensor]]):
    """The type and the bytes of each rounded matrix, read when it is asked for."""

    def __init__(self, weights: Weights, names: Mapping[str, str]) -> None:
        self._weights, self._names = weights, names
        stored = {short: weights.stored(name) for short, name in names.items()}
        self._packed = {name: one for name, one in stored.items() if isinstance(one, PackedArray)}

    def __getitem__(self, name: str) -> tuple[str, torch.Tensor]:
        stored = self._packed[name]
        if stored.shape[1] % block_type(stored.kind).block_size:  # Only the table can be padded.
            return "F32", self._weights.values(self._names[name], torch.float32).view(torch.uint8)
        return stored.kind, to_torch(stored.blocks())

    def __contains__(self, name: object) -> bool:
        return name in self._packed

    def __iter__(self) -> Iterator[str]:
        return iter(self._packed)

    def __len__(self) -> int:
        return len(self._packed)
