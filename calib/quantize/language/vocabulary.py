"""A `tokenizer.json` as a GGUF vocabulary: byte-level BPE, or SentencePiece with byte fallback."""

import json
import re
from pathlib import Path
from typing import Any

from gguf import GGUFWriter, TokenType

from calib.files.documents import read_json


def add_vocabulary(writer: GGUFWriter, path: Path, size: int) -> None:
    """`size` is the token table's, which may have rows to spare."""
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
