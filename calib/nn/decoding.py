"""Greedy decoding as a network's stages: `prefill` chooses a token, and each step one more."""

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.decoder import kv_cache
from calib.nn.network import Network
from calib.nn.tensors import Tensors


def first_token(inputs: Tensors, prompt: Tensors, logits: Tensor) -> dict[str, Tensor]:
    """The context of decoding, from the prompt's KV cache and its last token's logits [batch, ids].

    Its `tokens` has a place for the token of each step too. `is_real` is false for padding.
    """
    tokens = functional.pad(logits.argmax(dim=1, keepdim=True), (0, inputs["times"].shape[0]))
    is_real = torch.ones_like(prompt["keys.0"][:, 0, :, 0], dtype=torch.bool)
    if "attention_blocks" in inputs:
        is_real = inputs["attention_blocks"][:, : is_real.shape[1]] != 0
    return kv_cache(prompt) | {"tokens": tokens, "is_real": is_real}


def next_token(network: Network, context: Tensors) -> dict[str, Tensor]:
    """The context with one more of `tokens` filled in, and the KV cache one token longer."""
    tokens, step, language = context["tokens"], context["step"], network.language
    is_real = functional.pad(context["is_real"], (0, 1), value=True)
    place = language.rotation(context["is_real"].sum(1, keepdim=True), network.dtype)
    latest = network.look_up(tokens.index_select(1, step))
    read = language(latest, {**context, **place, "mask": is_real[:, None, None]}, cache=True)
    tokens = tokens.index_copy(1, step + 1, network.lm_head(read["hidden"]).argmax(dim=2))
    return kv_cache(read) | {"tokens": tokens, "is_real": is_real}
