"""Step 1: a Llama language model as a GGUF file, one tensor in memory at a time."""

from collections.abc import Mapping
from pathlib import Path
from statistics import mode

import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter, LlamaFileType

from calib.base.errors import CalibError
from calib.base.terminal import progress
from calib.files.arrays import Array
from calib.nn.blocks import KEPT, TYPES
from calib.policy.language_model import LanguageModel
from calib.quantize.drafts import drafting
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
    model: LanguageModel, path: Path, packed: Mapping[str, tuple[str, torch.Tensor]] | None = None
) -> None:
    """`packed` gives the type and the bytes of matrices that are rounded already, by their names
    in the model. All other tensors are written unquantized.
    """
    require_exportable(model)
    names = gguf_names(model.config.num_hidden_layers)

    def tensor(name: str) -> tuple[str, Array]:
        """Its type and its bytes, as uint8 [..., bytes in a row]."""
        values = model.stored(name)
        if packed and name in packed:
            kind, data = packed[name]
            if values.shape[1] % TYPES[kind].block_size:
                raise CalibError(
                    f"llama.cpp cannot run {name} as {kind}: its {values.shape[1]} columns are no "
                    f"multiple of {TYPES[kind].block_size}. Choose another type."
                )
        elif values.ndim == 2 and values.dtype == torch.bfloat16:
            kind, data = "BF16", values.contiguous().view(torch.uint8)
        else:
            kind, data = "F32", values.float().contiguous().view(torch.uint8)
        return kind, reorder(data.cpu(), names[name], model.head_size, to_gguf=True).numpy()

    with drafting(path) as draft, progress("Exporting", 2 * len(names), "tensor") as bar:
        writer, rows, kinds = GGUFWriter(draft, "llama"), {}, {}
        for name, gguf_name in names.items():
            kinds[name], data = tensor(name)
            rows[name], number = len(data), GGMLQuantizationType[kinds[name]]
            writer.add_tensor_info(gguf_name, data.shape, data.dtype, data.nbytes, number)
            bar.update()
        usual = mode(kinds[name] for name in matrix_names(model.config.num_hidden_layers))
        _describe(writer, model, rows[TABLE], usual)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in names:
            writer.write_tensor_data(tensor(name)[1])
            bar.update()
        writer.close()


def _describe(writer: GGUFWriter, model: LanguageModel, vocabulary: int, kind: str) -> None:
    config, presets = model.config, LlamaFileType.__members__
    # Only a label. Q3_K, Q4_K and Q5_K have it under the name of their purest mixture.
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
