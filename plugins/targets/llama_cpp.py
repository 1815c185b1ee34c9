"""The language model alone, as a GGUF file for llama.cpp."""

from pathlib import Path

from calib.base.errors import CalibError
from calib.files.compact import PackedArray
from calib.nn.blocks import BlockType, block_type
from calib.plugins.targets.weights import Weights
from calib.policy.model import PolicyModel
from calib.quantize.language.export import export_gguf, unlike_a_plain_llama
from calib.quantize.language.gguf_file import HEAD, gguf_names
from calib.quantize.target import Target

_FILE = "language.gguf"


class LlamaCpp(Target):
    def check(self, model: PolicyModel) -> None:
        if difference := unlike_a_plain_llama(model.language_model()):
            raise CalibError(
                f"target=llama_cpp writes only plain Llama models, and the language model of "
                f"{model.checkpoint.label} {difference}. Choose another target."
            )

    def can_run(
        self, model: PolicyModel, name: str, shape: tuple[int, ...], kind: BlockType
    ) -> bool:
        tensors = model.tensors
        is_in_file = name.startswith(f"{tensors.language}.") or name == tensors.lm_head
        return not is_in_file or shape[1] % kind.block_size == 0

    def write(self, compact: PolicyModel, original: PolicyModel, folder: Path) -> list[str]:
        language, tensors = original.language_model(), original.tensors
        weights, packed = Weights(compact, original), {}
        for short in gguf_names(language.config.num_hidden_layers):
            name = tensors.lm_head if short == HEAD else f"{tensors.language}.{short}"
            if isinstance(stored := weights.stored(name), PackedArray):
                is_padded = stored.shape[1] % block_type(stored.kind).block_size  # Only the table.
                packed[short] = weights.for_gguf(name, "F32" if is_padded else stored.kind)
        export_gguf(language, folder / _FILE, packed)
        return [
            f"llama-completion -m {{folder}}/{_FILE} -p Hello",
            "It is the language model alone, with no vision tower and no action head.",
        ]
