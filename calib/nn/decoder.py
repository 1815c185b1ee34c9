"""A stack of decoder layers, for any mask, any positions and sequences of unequal lengths.

The projections, norms, MLPs and rotary tables are transformers' own. Sequences are joined end to
end and not padded, so every row that a matrix sees is a real one.
"""

import importlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calib.nn.building import settings_of

KeyValues = dict[int, tuple[Tensor, Tensor]]
"""Each layer's rotated keys and its values, as [1, heads, rows, size]."""

_ROWS_TOGETHER = 1024  # More would only take memory.
_FAMILIES = {
    "llama": ("llama", "Llama", "LlamaRotaryEmbedding", "LlamaRMSNorm"),
    "gemma": ("gemma", "Gemma", "GemmaRotaryEmbedding", "GemmaRMSNorm"),
    "qwen2": ("qwen2_5_vl", "Qwen2_5_VL", "Qwen2_5_VLRotaryEmbedding", "Qwen2_5_VLRMSNorm"),
    "qwen3": ("qwen3_vl", "Qwen3VLText", "Qwen3VLTextRotaryEmbedding", "Qwen3VLTextRMSNorm"),
}


@dataclass
class Rows:
    """One sequence on its way through the layers."""

    hidden: Tensor
    positions: Tensor
    """[rows], or [3, rows] for Qwen's time, height and width."""
    allowed: Tensor | None = None
    """bool [rows, earlier rows + rows]; None if each row sees all."""
    earlier: KeyValues = field(default_factory=dict)
    cache: KeyValues | None = None
    """If given, it receives the keys and values of the earlier rows and these."""
    additions: Sequence[Tensor] = ()
    """[rows, width] each, added after the first layers."""

    def before(self, row: int) -> KeyValues:
        """The cached keys and values of the rows before this one."""
        assert self.cache is not None
        return {n: (k[:, :, :row], v[:, :, :row]) for n, (k, v) in self.cache.items()}


def following(
    earlier: KeyValues, hidden: Tensor, *, causal: bool, positions: Tensor | None = None
) -> Rows:
    """Rows that see all the earlier ones. Unless given, their positions continue from those."""
    start, count = earlier[0][0].shape[2], len(hidden)
    if positions is None:
        positions = torch.arange(start, start + count, device=hidden.device)
    allowed = (
        hidden.new_ones(count, start + count, dtype=torch.bool).tril(start) if causal else None
    )
    return Rows(hidden, positions, allowed, earlier)


class Batch:
    """Sequences whose rows are joined: all that a layer must know besides the rows themselves."""

    def __init__(self, sequences: Sequence[Rows], rotary: nn.Module) -> None:
        self.sequences, self._rotary = sequences, rotary
        self.lengths = [len(one.hidden) for one in sequences]
        self._angles = self._angles_at([one.positions for one in sequences])

    def rotated(self, heads: Tensor, positions: Sequence[Tensor] | None = None) -> Tensor:
        cos, sin = self._angles if positions is None else self._angles_at(positions)
        first, second = heads.chunk(2, dim=-1)
        return heads * cos + torch.cat([-second, first], dim=-1) * sin

    def remember(self, layer: int, keys: Tensor, values: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each sequence's keys and values, after its earlier ones."""
        pairs = []
        split = (joined.split(self.lengths, dim=2) for joined in (keys, values))
        for one, k, v in zip(self.sequences, *split, strict=True):
            if before := one.earlier.get(layer):
                k, v = torch.cat([before[0], k], dim=2), torch.cat([before[1], v], dim=2)
            if one.cache is not None:
                one.cache[layer] = k, v
            pairs.append((k, v))
        return pairs

    def _angles_at(self, positions: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        joined = torch.cat(list(positions), dim=-1).unsqueeze(-2)
        cos, sin = self._rotary(self.sequences[0].hidden, joined)
        return cos, sin


class Attention(nn.Module):
    q_proj: nn.Module
    k_proj: nn.Module
    v_proj: nn.Module
    o_proj: nn.Module

    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.layer_idx, self.head_dim = stock.layer_idx, stock.head_dim
        self.q_norm: nn.Module = nn.Identity()  # Only Qwen3 has these two.
        self.k_norm: nn.Module = nn.Identity()
        for name, child in stock.named_children():
            setattr(self, name, child)

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        queries = batch.rotated(self.q_norm(self.heads(self.q_proj(x))))
        masks = [one.allowed for one in batch.sequences]
        return self.attend(queries.split(batch.lengths, 2), self.keys_values(x, batch), masks)

    def keys_values(self, x: Tensor, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        keys = batch.rotated(self.k_norm(self.heads(self.k_proj(x))))
        return batch.remember(self.layer_idx, keys, self.heads(self.v_proj(x)))

    def heads(self, rows: Tensor) -> Tensor:
        """[rows, heads × size] to [1, heads, rows, size]."""
        return rows.view(1, len(rows), -1, self.head_dim).transpose(1, 2)

    def attend(
        self,
        queries: Sequence[Tensor],
        pairs: Sequence[tuple[Tensor, Tensor]],
        masks: Sequence[Tensor | None],
    ) -> Tensor:
        seen = [
            functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
            for q, (k, v), mask in zip(queries, pairs, masks, strict=True)
        ]
        return torch.as_tensor(self.o_proj(merged(torch.cat(seen, dim=2))))


def merged(heads: Tensor) -> Tensor:
    """[1, heads, rows, size] to [rows, heads × size]."""
    return heads[0].transpose(0, 1).flatten(1)


class Layer(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = stock.input_layernorm, Attention(stock.self_attn)
        self.post_attention_layernorm, self.mlp = stock.post_attention_layernorm, stock.mlp

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), batch)
        x = x + self.mlp(self.post_attention_layernorm(x))
        index: int = self.self_attn.layer_idx
        if index < len(batch.sequences[0].additions):
            x = x + torch.cat([one.additions[index] for one in batch.sequences])
        return torch.as_tensor(x)


class KeysOnlyLayer(Layer):
    """The last layer under an action expert, which reads nothing of it but keys and values."""

    def __init__(self, stock: Any) -> None:
        super().__init__(stock)
        del self.self_attn.q_proj, self.self_attn.o_proj, self.post_attention_layernorm, self.mlp

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        self.self_attn.keys_values(self.input_layernorm(x), batch)
        return x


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

    def forward(self, sequences: Sequence[Rows], *condition: Tensor) -> list[Tensor]:
        """Each sequence's final states. All pass a layer before the next layer is needed."""
        batches = [Batch(group, self.rotary) for group in _groups(sequences)]
        states = [torch.cat([one.hidden for one in batch.sequences]) for batch in batches]
        for layer in self.layers:
            for number, batch in enumerate(batches):
                states[number] = layer(states[number], batch, *condition)
        finals = (
            self.norm(x, *condition).split(b.lengths) for x, b in zip(states, batches, strict=True)
        )
        return [final for group in finals for final in group]


def _groups(sequences: Sequence[Rows]) -> Iterator[list[Rows]]:
    group: list[Rows] = []
    for one in sequences:
        if group and sum(len(rows.hidden) for rows in (*group, one)) > _ROWS_TOGETHER:
            yield group
            group = []
        group.append(one)
    yield group


def llama_config(settings: Mapping[str, Any], **changes: Any) -> Any:
    """`changes` may set `rope_theta`, however the settings spell theirs."""
    from transformers import LlamaConfig

    kept = settings_of(settings)
    if "rope_theta" in changes:
        kept.pop("rope_parameters", None)
    return LlamaConfig(**kept | changes)
