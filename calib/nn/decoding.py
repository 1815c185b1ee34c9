"""Greedy decoding as a network's stages: `prefill` chooses a token, and each step one more."""

import torch
from torch import Tensor
from torch.nn import functional

from calib.nn.decoder import kv_cache
from calib.nn.network import Network
from calib.nn.tensors import Tensors


def first_token(inputs: Tensors, prompt: Tensors, logits: Tensor) -> dict[str, Tensor]:
    """The context of decoding, from the prompt's KV cache and its last token's logits [batch, ids].

    Its `tokens` has a place for the token of each step too.
    """
    tokens = functional.pad(logits.argmax(dim=1, keepdim=True), (0, inputs["times"].shape[0]))
    return kv_cache(prompt) | {"tokens": tokens}


def next_token(network: Network, context: Tensors) -> dict[str, Tensor]:
    """The context with one more of `tokens` filled in, and the KV cache one token longer."""
    tokens, step, language = context["tokens"], context["step"], network.language
    position = torch.full_like(step, context["keys.0"].shape[2])[None]
    latest = network.look_up(tokens.index_select(1, step))
    read = language(latest, {**context, **language.rotation(position, network.dtype)}, cache=True)
    chosen = network.lm_head(read["hidden"]).argmax(dim=2)
    return kv_cache(read) | {"tokens": tokens.index_copy(1, step + 1, chosen)}
