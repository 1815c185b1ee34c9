"""Weights, tokenizers and observations that are the same with any version of any library.

The builders draw from torch and train a tokenizer, and a release may change either. So all that
they drew is replaced here, with numbers that follow from a name by SHAKE-256.
"""

import hashlib
import json
import math

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

_LLAMAS_SPACE = 29871


def numbers(name, *shape):
    """float32 from -1 to 1, in steps of 1/128."""
    drawn = np.frombuffer(hashlib.shake_256(name.encode()).digest(math.prod(shape)), np.int8)
    return drawn.reshape(shape) / np.float32(128)


def picture(name, height, width):
    """Coloured blocks with a grain, so that both a shift and a filter change it."""
    rows, columns = (np.arange(side) * 5 // side for side in (height, width))
    blocks = numbers(name, 5, 5, 3)[rows][:, columns]
    return (128 + 96 * blocks + 31 * numbers(f"{name} grain", height, width, 3)).astype(np.uint8)


def _weight(name, like):
    values = numbers(name, *like.shape)
    if like.ndim == 1:
        values = values / 8 + (not name.endswith("bias"))
    else:  # GR00T's matrices for each robot are [robots, inputs, outputs].
        inputs = like.shape[1] if name.endswith(".W") else math.prod(like.shape[1:])
        values = values * np.float32(math.sqrt(3 / inputs))
    # As in the builders, rows of zeros keep plain OpenVLA to its action tokens.
    is_kept = like.reshape(len(like), -1).any(1) | (not name.endswith("lm_head.weight"))
    return torch.from_numpy(values).movedim(0, -1).mul(is_kept).movedim(-1, 0).to(like.dtype)


def _weights(tensors):
    return {name: _weight(name, like).contiguous() for name, like in tensors.items()}


def _one_token_for_each_byte(path):
    tokenizer = json.loads(path.read_text())
    special = [token["content"] for token in tokenizer["added_tokens"]]
    tokens = [*special, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    if "</s>" in special:  # OpenVLA's code knows this id by heart.
        vocabulary["Ġ"] = _LLAMAS_SPACE
    tokenizer["model"] |= {"vocab": vocabulary, "merges": []}
    path.write_text(json.dumps(tokenizer))


def seeded(folder):
    """Replace a tiny checkpoint's weights and tokenizers."""
    for path in folder.rglob("model*.safetensors"):
        save_file(_weights(load_file(path)), path, {"format": "pt"})
    for path in folder.glob("*.pt"):
        torch.save(_weights(torch.load(path)), path)
    for path in folder.rglob("tokenizer.json"):
        _one_token_for_each_byte(path)
    return folder
