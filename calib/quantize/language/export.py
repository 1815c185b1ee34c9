"""Writes a Llama language model and its vocabulary as a GGUF file for llama.cpp."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any

import torch
from gguf import GGML_QUANT_VERSION, GGUFWriter, LlamaFileType, TokenType

from calib.base.errors import CalibError
from calib.files.arrays import BFLOAT16, Array
from calib.files.documents import read_json
from calib.nn.blocks import KEPT, TYPES
from calib.policy.language_model import LanguageModel
from calib.quantize.gguf_writer import GgufTensor, write_gguf
from calib.quantize.language.gguf_file import TABLE, gguf_names, matrix_names, reorder


def unlike_a_plain_llama(model: LanguageModel) -> str | None:
    """What keeps it from being exported, as the rest of a sentence about it."""
    config = model.config
    if model.family != "llama":
        return f"is a {model.family}"
    if (rope := config.rope_parameters["rope_type"]) != "default":
        return f"has rope_type {rope}"
    if config.attention_bias or config.mlp_bias:
        return "has biases"
    return None if config.hidden_act == "silu" else f"has hidden_act {config.hidden_act}"


def require_exportable(model: LanguageModel) -> None:
    if difference := unlike_a_plain_llama(model):
        raise CalibError(
            f"calib exports only plain Llama models, and this one {difference}. Convert its "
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
        array = model.array(name)
        kind = "BF16" if len(array.shape) == 2 and array.dtype == BFLOAT16 else "F32"

        def read() -> Array:
            return model.stored(name).to(KEPT[kind]).contiguous().view(torch.uint8).numpy()

        return GgufTensor(kind, array.shape, read)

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
    _add_vocabulary(writer, model.tokenizer_file, vocabulary)


def _add_vocabulary(writer: GGUFWriter, path: Path, size: int) -> None:
    """Add a `tokenizer.json` of byte-level BPE, or of SentencePiece with byte fallback. `size` is
    the token table's, which may have rows to spare."""
    tokenizer = read_json(path)
    model, added = tokenizer["model"], {token["id"]: token for token in tokenizer["added_tokens"]}
    texts = {number: text for text, number in model["vocab"].items()}
    texts |= {number: token["content"] for number, token in added.items()}
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    is_sentencepiece = bool(model.get("byte_fallback"))

    def kind(number: int) -> TokenType:
        if number not in texts:
            return TokenType.UNUSED
        if is_sentencepiece and re.fullmatch(r"<0x[0-9A-F]{2}>", texts[number]):
            return TokenType.BYTE
        if number in added:
            return TokenType.CONTROL if added[number]["special"] else TokenType.USER_DEFINED
        return TokenType.NORMAL

    tokens = [texts.get(number, f"[PAD{number}]") for number in range(size)]
    writer.add_tokenizer_model("llama" if is_sentencepiece else "gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([kind(number) for number in range(size)])
    if is_sentencepiece:
        # llama.cpp merges the pair with the highest score first, so a score is minus a rank.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    else:
        splits_digits = "Digits" in json.dumps(tokenizer["pre_tokenizer"])
        writer.add_tokenizer_pre("smollm" if splits_digits else "gpt-2")
        writer.add_token_merges([" ".join(pair) for pair in merges])
    writer.add_add_bos_token(is_sentencepiece)
    _add_special_tokens(writer, path.with_name("tokenizer_config.json"), tokens)


def _add_special_tokens(writer: GGUFWriter, path: Path, tokens: list[str]) -> None:
    settings: dict[str, Any] = read_json(path) if path.is_file() else {}
    for role in ("bos", "eos", "unk", "pad"):
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        if text in tokens:
            getattr(writer, f"add_{role}_token_id")(tokens.index(text))
