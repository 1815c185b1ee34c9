"""Writes a Llama language model as a GGUF file for llama.cpp."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import mode

import torch
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType

from calib.base.errors import CalibError
from calib.files.arrays import Array
from calib.nn.blocks import KEPT, TYPES
from calib.policy.language_model import LanguageModel
from calib.quantize.gguf_writer import GgufTensor, write_gguf
from calib.quantize.language.names import TABLE, gguf_names, matrix_names, reorder
from calib.quantize.language.vocabulary import add_vocabulary


def require_exportable(model: LanguageModel) -> None:
    config = model.config
    is_plain_llama = (
        model.family == "llama"
        and config.rope_parameters["rope_type"] == "default"
        and not (config.attention_bias or config.mlp_bias or config.hidden_act != "silu")
    )
    if not is_plain_llama:
        raise CalibError(
            f"calib exports only plain Llama models, and this one is a {model.family}. Convert its "
            "language model to an F16 or BF16 GGUF file with llama.cpp's tools and give that as "
            "gguf=PATH, or stop at the importance matrix with type=null."
        )


def export_gguf(
    model: LanguageModel, path: Path, packed: Mapping[str, GgufTensor] | None = None
) -> None:
    """`packed` gives matrices that are rounded already, by their names in the model. All other
    tensors are written unquantized."""
    require_exportable(model)
    names = gguf_names(model.config.num_hidden_layers)

    def unquantized(name: str) -> GgufTensor:
        values = model.stored(name)
        kind = "BF16" if values.ndim == 2 and values.dtype == torch.bfloat16 else "F32"

        def read() -> Array:
            return model.stored(name).to(KEPT[kind]).contiguous().view(torch.uint8).numpy()

        return GgufTensor(kind, tuple(values.shape), read)

    def in_gguf_order(name: str) -> GgufTensor:
        tensor = (packed or {}).get(name) or unquantized(name)
        if tensor.shape[-1] % (block := TYPES[tensor.type].block_size):
            raise CalibError(
                f"llama.cpp cannot run {name} as {tensor.type}: its {tensor.shape[-1]} columns are "
                f"no multiple of {block}. Choose another type."
            )
        head = model.head_size
        return replace(tensor, read=lambda: reorder(tensor.read(), names[name], head, to_gguf=True))

    tensors = {gguf_name: in_gguf_order(name) for name, gguf_name in names.items()}
    matrices = matrix_names(model.config.num_hidden_layers).values()
    header, usual = GGUFWriter(None, "llama"), mode(tensors[name].type for name in matrices)
    _describe(header, model, tensors[names[TABLE]].shape[0], usual)
    write_gguf(path, header, tensors)


def _describe(writer: GGUFWriter, model: LanguageModel, vocabulary: int, kind: str) -> None:
    config, presets = model.config, LlamaFileType.__members__
    # The file type is only a label. For Q3_K, Q4_K and Q5_K it is that of their purest preset.
    labels = (f"MOSTLY_{kind}", f"MOSTLY_{kind}_S", f"ALL_{kind}")
    writer.add_file_type(next(presets[label] for label in labels if label in presets))
    if kind not in KEPT:
        writer.add_quantization_version(GGML_QUANT_VERSION)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(model.head_size)
    writer.add_value_length(model.head_size)
    writer.add_rope_dimension_count(model.head_size)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(vocabulary)
    add_vocabulary(writer, model.tokenizer_file, vocabulary)
