"""A stack of decoder layers, for any attention mask and any positions.

The projections, norms, MLPs and rotary tables are transformers' own. All that a layer needs besides
its input is in a *context*, from which it takes these tensors:

    cos, sin           the rotary angles of the tokens, from `Decoder.rotation`
    mask               bool [batch, 1, tokens, earlier + tokens]; without it, each token sees all
    keys.N, values.N   layer N's KV cache of earlier tokens, [batch, heads, earlier, size]
    added.N            what is added to the output of layer N
"""

import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from calib.nn.building import settings_of
from calib.nn.tensors import Tensors

_FAMILIES = {
    "llama": ("llama", "Llama", "LlamaRotaryEmbedding", "LlamaRMSNorm"),
    "gemma": ("gemma", "Gemma", "GemmaRotaryEmbedding", "GemmaRMSNorm"),
    "qwen2": ("qwen2_5_vl", "Qwen2_5_VL", "Qwen2_5_VLRotaryEmbedding", "Qwen2_5_VLRMSNorm"),
    "qwen3": ("qwen3_vl", "Qwen3VLText", "Qwen3VLTextRotaryEmbedding", "Qwen3VLTextRMSNorm"),
}


def rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Apply rotary position embeddings, which turn the two halves of each head."""
    if has_torch_function((heads,)):  # An exporter may have one operator for all of this.
        return handle_torch_function(rotated, (heads,), heads, cos, sin)
    first, second = heads.chunk(2, dim=-1)
    return heads * cos + torch.cat([-second, first], dim=-1) * sin


def merged(heads: Tensor) -> Tensor:
    """[batch, heads, tokens, size] to [batch, tokens, heads × size]."""
    return heads.transpose(1, 2).flatten(2)


def kv_cache(context: Tensors) -> dict[str, Tensor]:
    return {name: t for name, t in context.items() if name.startswith(("keys.", "values."))}


def causal_after(visible: Tensor, count: int) -> Tensor:
    """The mask of `count` new tokens, which see the `visible` [batch, earlier] ones, and each
    other causally."""
    own = visible.new_ones(count, count).tril().expand(visible.shape[0], -1, -1)
    return torch.cat([visible[:, None].expand(-1, count, -1), own], dim=2)[:, None]


class Attention(nn.Module):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = stock.layer_idx, stock.head_dim
        self.cache_names = f"keys.{self.layer_idx}", f"values.{self.layer_idx}"
        self.q_norm: nn.Module = nn.Identity()  # Only Qwen3 has these two.
        self.k_norm: nn.Module = nn.Identity()
        for name, child in stock.named_children():
            setattr(self, name, child)

    def forward(self, x: Tensor, context: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """The output, and the keys and values of the earlier tokens and these."""
        queries = rotated(self.q_norm(self.heads(self.q_proj(x))), context["cos"], context["sin"])
        keys, values = self.keys_values(x, context)
        return self.attend(queries, keys, values, context.get("mask")), keys, values

    def keys_values(self, x: Tensor, context: Tensors) -> tuple[Tensor, Tensor]:
        keys = rotated(self.k_norm(self.heads(self.k_proj(x))), context["cos"], context["sin"])
        values = self.heads(self.v_proj(x))
        if self.cache_names[0] not in context:
            return keys, values
        earlier_keys, earlier_values = (context[name] for name in self.cache_names)
        return torch.cat([earlier_keys, keys], dim=2), torch.cat([earlier_values, values], dim=2)

    def heads(self, x: Tensor) -> Tensor:
        """[batch, tokens, heads × size] to [batch, heads, tokens, size]."""
        return x.unflatten(2, (-1, self.head_dim)).transpose(1, 2)  # type: ignore[no-any-return]

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        seen = functional.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)
        return self.o_proj(merged(seen))  # type: ignore[no-any-return]


class Layer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = stock.input_layernorm, Attention(stock.self_attn)
        self.post_attention_layernorm, self.mlp = stock.post_attention_layernorm, stock.mlp

    def forward(self, x: Tensor, context: Tensors, cache: bool = False) -> Any:
        """The output. With `cache`, a tuple of that, the keys and the values."""
        attended, keys, values = self.self_attn(self.input_layernorm(x), context)
        x = x + attended
        x = x + self.mlp(self.post_attention_layernorm(x))
        if (added := context.get(f"added.{self.self_attn.layer_idx}")) is not None:
            x = x + added
        return (x, keys, values) if cache else x


class KeysOnlyLayer(Layer):
    """The last layer under an action expert, which reads nothing of it but keys and values."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        del self.self_attn.q_proj, self.self_attn.o_proj, self.post_attention_layernorm, self.mlp

    def forward(self, x: Tensor, context: Tensors, cache: bool = True) -> Any:
        return x, *self.self_attn.keys_values(self.input_layernorm(x), context)


class Decoder(nn.Module):
    def __init__(self, family: str, config: Any, keys_only: bool = False) -> None:
        super().__init__()
        self.family, self.config = family, config
        package, stem, rotary, norm = _FAMILIES[family]
        stock = importlib.import_module(f"transformers.models.{package}.modeling_{package}")
        layers = [
            getattr(stock, f"{stem}DecoderLayer")(config, n)
            for n in range(config.num_hidden_layers)
        ]
        self.layers = nn.ModuleList(map(Layer, layers))
        self.norm: nn.Module = getattr(stock, norm)(config.hidden_size, config.rms_norm_eps)
        self.rotary: nn.Module = getattr(stock, rotary)(config)
        if keys_only:
            self.layers[-1], self.norm = KeysOnlyLayer(layers[-1]), nn.Identity()

    def forward(self, x: Tensor, context: Tensors, cache: bool = False) -> Tensors:
        """`hidden`, the final states [batch, tokens, width]. With `cache`, also the KV cache."""
        found = {}
        for number, layer in enumerate(self.layers):
            x = layer(x, context, cache)
            if isinstance(x, tuple):  # A layer that the quantizer skips gives no cache.
                x, found[f"keys.{number}"], found[f"values.{number}"] = x
        return found | {"hidden": self.norm(x)}

    def rotation(self, positions: Tensor, dtype: torch.dtype) -> dict[str, Tensor]:
        """`cos` and `sin` at positions [batch, tokens], or at Qwen's [batch, 3, tokens]."""
        cos, sin = self.rotary(positions.new_empty(0, dtype=dtype), positions.movedim(0, -2))
        return {"cos": cos[:, None], "sin": sin[:, None]}


def llama_config(settings: Mapping[str, Any], **changes: Any) -> Any:
    """A `LlamaConfig`. `changes` may set `rope_theta`, however the settings spell theirs."""
    from transformers import LlamaConfig

    kept = settings_of(settings)
    if "rope_theta" in changes:
        kept.pop("rope_parameters", None)
    return LlamaConfig(**kept | changes)
