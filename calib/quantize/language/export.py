"""Step 1: a Llama language model as an unquantized GGUF file, one tensor in memory at a time."""

from pathlib import Path

import torch
from gguf import GGMLQuantizationType, GGUFWriter, LlamaFileType

from calib.base.errors import CalibError
from calib.base.terminal import progress
from calib.contracts.language_model import LanguageModel
from calib.quantize.drafts import drafting
from calib.quantize.language.names import TABLE, gguf_names, reorder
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


def export_gguf(model: LanguageModel, path: Path) -> None:
    require_exportable(model)
    names = gguf_names(model.config.num_hidden_layers)

    def tensor(name: str) -> torch.Tensor:
        stored = reorder(model.stored(name), names[name], model.head_size, to_gguf=True)
        return stored if stored.ndim == 2 and stored.dtype == torch.bfloat16 else stored.float()

    with drafting(path) as draft, progress("Exporting", 2 * len(names), "tensor") as bar:
        writer, shapes = GGUFWriter(draft, "llama"), {}
        for name, gguf_name in names.items():
            value = tensor(name)
            shapes[name] = value.shape
            kind = GGMLQuantizationType["BF16" if value.dtype == torch.bfloat16 else "F32"]
            as_stored = _for_writer(value)
            writer.add_tensor_info(
                gguf_name, value.shape, as_stored.numpy().dtype, value.nbytes, kind
            )
            bar.update()
        _describe(writer, model, shapes[TABLE][0], kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in names:
            writer.write_tensor_data(_for_writer(tensor(name)).numpy())
            bar.update()
        writer.close()


def _for_writer(tensor: torch.Tensor) -> torch.Tensor:
    """NumPy has no bfloat16, and the writer needs only the bytes."""
    return tensor.view(torch.float16) if tensor.dtype == torch.bfloat16 else tensor


def _describe(
    writer: GGUFWriter, model: LanguageModel, vocabulary: int, kind: GGMLQuantizationType
) -> None:
    config = model.config
    writer.add_file_type(LlamaFileType["MOSTLY_BF16" if kind.name == "BF16" else "ALL_F32"])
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
    add_vocabulary(writer, model.tokenizer_file(), vocabulary)
